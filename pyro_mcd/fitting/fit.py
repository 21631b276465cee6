"""`fit`: any network in one call."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from pyro_mcd._utils.notices import DivergenceError, each_notice_once, notify
from pyro_mcd._utils.turns import in_turn
from pyro_mcd.data.dataset import StreamedDataset
from pyro_mcd.data.reading import read_rows
from pyro_mcd.fitting.fitter import Fitter
from pyro_mcd.inference.shard import Shard
from pyro_mcd.io.checkpoint_file import Checkpoint, identity_of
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
    missing: Any = None


_ABOUT_ROWS = "groups", "time_ordered", "sample_weight", "validation", "missing"


@signature_of(_Arguments)
@in_turn()
@each_notice_once()
def fit(x: Any, y: Any = None, **keywords: Any) -> Posterior:
    r"""Fit a Bayesian neural network, or your own Pyro model, to the rows of `x` and `y`.

    Whatever you set is used as given. The rest is chosen by the log density of rows that are held
    out from `x`, and `Posterior.settings` and `Posterior.tuning` show the result. Unless you name
    a guide, a network or a model, the fit is dropout with curvature, whose uncertainty grows away
    from the training rows.

    Training maximises the evidence lower bound (ELBO) by stochastic variational inference:

    .. math::

        \frac{N}{B} \sum_{n=1}^{B} \mathbb{E}_{q(w)} \log p(y_n \mid x_n, w)
        - \mathrm{KL}(q \,\|\, p)

    Here N is the number of rows, B is the size of a batch, q is the guide's distribution over the
    weights w, and the KL divergence is from their prior.

    Real targets and the inputs of the built-in network are standardised for training, and constant
    input columns are ignored. All results are in your own units. If you press Ctrl-C, `fit`
    returns what it has trained so far, without curvature. It changes neither your network, nor
    Pyro's parameter store, nor the random states, nor torch's thread count.

    Args:
        x: the inputs, with one row for each example, as an array, a tensor or a DataFrame. With
            `net`, it may also be a tuple or dict of arrays. It may instead be a `DataLoader` that
            gives both inputs and targets.
        y: the targets, of shape (rows,) or (rows, columns). It may instead be the name of their
            column in `x`, or of their key in a loader's dicts, which is "labels" by default. With
            `net`, each row's target may be an image or a sequence, of labels or of numbers. NaN
            masks one element, and a row with no target at all is set aside.
        groups: a label for each row, or the name of a column of labels, which is then not used as
            an input. Tuning holds out whole groups.
        time_ordered: True if the rows are in order of time. It may instead give each row's time,
            or name a column of times. Tuning then holds out the latest rows.
        sample_weight: how many times each row counts, or the name of a column that says so. A
            weight of 2 counts the row twice, and 0 leaves it out.
        validation: a pair (x, y) or a `DataLoader`, on which tuning scores its candidates in place
            of its own folds. `Posterior.history` and `callback` get the fit's score on it.
        missing: the numbers or words that stand for a missing value in `x` and `y`, such as
            `[-200]`. The posterior and its file remember them for new rows.
        {keywords}

    Returns:
        A `Posterior`, which predicts, exports to ArviZ and saves.

    Raises:
        DivergenceError: if the loss stops being finite.

    Notes:
        If you name no likelihood, floats are regressed, and strings, booleans and categoricals are
        classified. Integers are classified if they have two distinct values, or if they number up
        to 20 classes from 0 or 1, with no gap and at least two rows per class on average. Other
        integers are regressed. A `Notice` says which way integers were read. Columns that hold a
        single one among zeros in every row are one-hot labels, and are classified.

        Each likelihood expects certain targets, and certain outputs from your own network:

        - "gaussian" is for real targets, and takes one output for each column. `Gaussian` can fix
          its noise.
        - "student-t" is for real targets with outliers, and takes one output for each column.
          `StudentT` sets its degrees of freedom.
        - "heteroscedastic" and "heteroscedastic-t" are for real targets whose noise varies from
          row to row. They take all the means, and then all the log scales.
        - "log-normal" and "heteroscedastic-log-normal" are for positive targets, such as prices.
          They take what "gaussian" and "heteroscedastic" take, for the targets' logarithms.
        - "mixture-density" is for real targets with skewed noise or several modes. It takes 13
          outputs for each column.
        - "categorical" is for one column of labels, or one-hot ones, and takes one logit for each
          class.
        - "bernoulli" is for one or more columns of two labels, and takes one logit for each.
        - "poisson" and "negative-binomial" are for counts, and take one log mean for each column.
          The second allows for counts that vary more than Poisson's do.
        - Your own subclass of `Likelihood` says what it takes. By default its targets are not
          standardised.

    Examples:
        The plain call is `mcd.fit(x, y)`. These settings leave nothing to search for.

        >>> import pyro_mcd as mcd
        >>> import numpy as np
        >>> rng = np.random.default_rng(0)
        >>> x = rng.uniform(-2, 2, size=(200, 1))
        >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
        >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
        >>> posterior = mcd.fit(x, y, likelihood="gaussian", **settings)
        >>> prediction = posterior.predict([[1.0], [10.0]])
        >>> round(prediction.mean[0])  # The truth is 3.
        3
        >>> near, far = prediction.epistemic_std
        >>> print(far > 3 * near)
        True
    """
    fitter = Fitter.of(keywords)
    settings, options, shard = fitter.settings, fitter.options, None
    if options.distributed:
        shard = Shard.join(fitter.device)
    about_rows = {name: keywords[name] for name in _ABOUT_ROWS if name in keywords}
    data = read_rows(x, y, fitter.reader, gather=shard.gather if shard else None, **about_rows)
    if shard is not None:
        shard = replace(
            shard, presharded=isinstance(data, StreamedDataset) and data.stream.is_sharded
        )
        if shard.rank:
            fitter = replace(fitter, options=replace(options, progress=False))
    problem = fitter.problem(data, int(options.seed))
    if shard is not None:
        each = shard.gather((identity_of(settings, options, data), problem.units))
        if any(identity != each[0][0] for identity, _ in each):
            raise ValueError(
                "every process must pass the same rows, settings and seed: fit shares out each "
                "batch itself. Only a DataLoader with a DistributedSampler may differ."
            )
        problem = problem.in_units(each[0][1])  # The first process's weights are those that count.
    checkpoint = None
    if options.checkpoint is not None:
        writes = shard is None or shard.rank == 0
        checkpoint = Checkpoint(settings, options, data, problem, writes=writes)
        problem = checkpoint.problem
    (result,) = fitter.fit_each([problem], shard, checkpoint)
    if isinstance(result, DivergenceError):
        raise result
    if result.interrupted:
        steps, draws = len(result.records[-1].terms), result.settings.samples
        done = f"{draws} draws of each chain" if draws and not steps else f"{steps} steps"
        notify(f"Interrupted after {done}: the fit is unfinished.")
    return result
