"""`fit`: any network in one call."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

from pyro_mcd._utils.notices import DivergenceError, notify
from pyro_mcd._utils.turns import in_turn
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.training_rows import training_rows
from pyro_mcd.fitting.fitter import Fitter
from pyro_mcd.inference.engine.shard import Shard
from pyro_mcd.io.checkpoint_file import Checkpoint, began_in_format_1, identity_of
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.settings.keywords import signature_of
from pyro_mcd.settings.options import Options
from pyro_mcd.settings.settings import Settings


@dataclass(frozen=True, eq=False)
class _Arguments(Options, Settings):
    x: Any
    y: Any = None
    _: KW_ONLY
    groups: Any = None
    time_ordered: Any = False
    sample_weight: Any = None
    validation: Any = None


_ABOUT_ROWS = "groups", "time_ordered", "sample_weight", "validation"


@signature_of(_Arguments)
@in_turn()
def fit(x: Any, y: Any = None, **keywords: Any) -> Posterior:
    """Fit a Bayesian neural network to the rows of `x` and `y` by minibatch SVI.

        posterior = fit(x, y)
        lower, upper = posterior.predict(x_new).interval(0.9)

    What you set is used as given. The rest is chosen by held-out log density on these rows, and
    `posterior.settings` and `posterior.tuning` show the result. Unless you name a guide, a network
    or a model, it is dropout with curvature, whose uncertainty grows away from the training rows.

    Args:
        x: inputs, one row each: an array, a tensor or a DataFrame; with `net`, also a tuple or
            dict of arrays. Or a `DataLoader` of inputs and targets.
        y: targets. Floats regress; strings, booleans and categoricals classify. Integers classify
            if there are two values, or they number up to 20 classes from 0 or 1. Or the name of the
            target's column in `x`, or of its key in a loader's dicts ("labels" by default).
            With `net`, each row's target may be an image or a sequence, of labels or numbers.
        groups: a label for each row, or the name of a column of them, which is then no input.
            Tuning holds out whole groups.
        time_ordered: True if later rows come after earlier ones; or each row's time, or the name of
            a column of times. Tuning then holds out the latest rows.
        sample_weight: how many times each row counts, or the name of a column of that. A weight of
            2 is the row twice, and 0 leaves it out.
        validation: a pair (x, y) or a `DataLoader`, on which tuning scores its candidates in place
            of its own folds. `history` and `callback` get the fit's score on it.
        {keywords}
    """
    path = keywords.get("checkpoint")
    is_first_release = path is not None and began_in_format_1(path)
    if is_first_release and keywords.get("guide") is None:
        keywords["guide"] = "dropout"  # It was begun when that was the default, and ends so.
    fitter, shard = replace(Fitter.of(keywords), is_first_release=is_first_release), None
    settings, options = fitter.settings, fitter.options
    if options.distributed:
        shard = Shard.join(fitter.device)
    about_rows = {name: keywords[name] for name in _ABOUT_ROWS if name in keywords}
    data = training_rows(
        partial(fitter.read, gather=shard.gather if shard else None), x, y, **about_rows
    )
    if shard is not None:
        shard = replace(shard, presharded=data.stream is not None and data.stream.is_sharded)
        if shard.rank:
            fitter = replace(fitter, options=replace(options, progress=False))
    task = fitter.task(data, int(options.seed))
    (result,) = fitter.fit_each([task], shard, _checkpoint(settings, options, data, shard))
    if isinstance(result, DivergenceError):
        raise result
    if result.interrupted:
        notify(f"Interrupted after {len(result.records[-1].terms)} steps: the fit is unfinished.")
    return result


def _checkpoint(
    settings: Settings, options: Options, data: Dataset, shard: Shard | None
) -> Checkpoint | None:
    """Also makes sure that several processes have been asked for the same fit."""
    if options.checkpoint is None and shard is None:
        return None
    identity = identity_of(settings, options, data)
    if shard is not None and len(set(shard.gather(identity))) > 1:
        raise ValueError(
            "every process must pass the same rows, settings and seed: fit shares out each "
            "batch itself. Only a DataLoader with a DistributedSampler may differ."
        )
    if options.checkpoint is None:
        return None
    writes = shard is None or shard.rank == 0
    return Checkpoint(options.checkpoint, identity, options.checkpoint_seconds, writes=writes)
