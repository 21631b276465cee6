"""`compare`: which guide should I use?"""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np
from joblib import Parallel, delayed, effective_n_jobs

from pyro_mcd.checks import check_count, check_fraction
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.diagnostics.comparison import Comparison, Trial
from pyro_mcd.guides.auto import AutoDropout
from pyro_mcd.inference.loop import progress_bar
from pyro_mcd.inference.replica import spawn_seed
from pyro_mcd.models.likelihoods import as_likelihood
from pyro_mcd.notices import DivergenceError, collected_notices, notify
from pyro_mcd.posterior.fitter import Fitter, Task
from pyro_mcd.predictive.scores import score_rows
from pyro_mcd.tuning.candidates import free_settings
from pyro_mcd.tuning.folds import deal_folds
from pyro_mcd.tuning.settings import Guide, Settings

# Untuned splits train together as replicas; a tuned one has replicas enough of its own. The
# grouping is fixed, so that results do not depend on the number of workers.
SPLITS_PER_JOB = 8
# Pyro's handler stack belongs to the process, so workers that are threads have to take turns.
_ONE_JOB_PER_PROCESS = threading.RLock()

Outcome = Trial | DivergenceError


class Fold(NamedTuple):
    number: int
    test_rows: Array
    seed: int


def compare(
    x: Any,
    y: Any,
    guides: Sequence[Guide] | Mapping[str, Guide | Mapping[str, Any]] = ("dropout", "mean-field"),
    *,
    splits: int = 5,
    draws: int = 500,
    level: float = 0.9,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Comparison:
    """Cross-validate several guides on the same splits and seeds; rank by held-out log density.

        compare(x, y, ["dropout", "mean-field", AutoNormal])
        compare(x, y, {"low": {"drop_rate": 0.01}, "high": {"drop_rate": 0.2}}, hidden=(50,))

    Args:
        x, y: as for `fit`.
        guides: names or functions from a model to a guide; or a mapping from each row's name to
            one of those, or to that row's own keywords of `fit`.
        splits: how many folds. Every row is held out once, and classes are stratified.
        draws: posterior draws per prediction.
        level: the probability of the intervals whose coverage and width are reported.
        seed: fixes the splits and every fit.
        n_jobs: joblib workers. Under `joblib.parallel_config("dask")`, they are a cluster's.
        progress: whether to show bars; by default, in terminals and notebooks.
        options: keywords of `fit`, for every row. `drop_rate` goes to the rows that have rates.
    """
    check_count("draws", draws)
    check_count("seed", seed, minimum=0)
    check_fraction("level", level)
    fitters = {name: _fitter(options, own) for name, own in _named(guides).items()}
    if options.get("drop_rate") is not None and not any(
        fitter.settings.has_rates for fitter in fitters.values()
    ):
        raise ValueError("drop_rate has no meaning for any of these guides")
    data = Dataset.of(x, y, _common_kind(fitters), next(iter(fitters.values())).settings.net)
    test_rows = _folds(data, check_count("splits", splits, minimum=2), seed)
    folds = [Fold(index, rows, spawn_seed(seed, index)) for index, rows in enumerate(test_rows)]

    jobs = []
    for name, fitter in fitters.items():
        size = 1 if free_settings(fitter.settings, data.targets.kind == "real") else SPLITS_PER_JOB
        jobs += [(name, folds[start : start + size]) for start in range(0, splits, size)]
    # Alternating the guides lets workers compile different steps at the same time.
    jobs.sort(key=lambda job: job[1][0].number)
    run = Parallel(n_jobs=n_jobs, return_as="generator")
    inner = progress if effective_n_jobs(n_jobs) == 1 else False
    calls = (
        delayed(_run_job)(replace(fitters[name], progress=inner), data, part, draws, level)
        for name, part in jobs
    )
    results: dict[str, list[Outcome]] = {name: [] for name in fitters}
    notices: dict[str, None] = {}
    with progress_bar(len(fitters) * splits, "compare", progress, unit="fit") as bar:
        for (outcomes, messages), (name, _) in zip(run(calls), jobs, strict=True):
            results[name] += outcomes
            notices |= dict.fromkeys(f"{name}: {message}" for message in messages)
            bar.update(len(outcomes))
    for message in notices:
        notify(message)
    return Comparison(results, data, test_rows)


def _run_job(
    fitter: Fitter, data: Dataset, folds: Sequence[Fold], draws: int, level: float
) -> tuple[list[Outcome], list[str]]:
    """Fit and score some splits. Notices are returned, since a worker's would go unseen."""
    with _ONE_JOB_PER_PROCESS, collected_notices() as messages:
        everything = np.arange(len(data))
        tasks = [Task(data.take(np.delete(everything, rows)), seed) for _, rows, seed in folds]
        outcomes: list[Outcome] = []
        for result, (_, rows, seed) in zip(fitter.fit_each(tasks), folds, strict=False):
            if isinstance(result, DivergenceError):
                outcomes.append(result)
                continue
            if result.interrupted:
                raise KeyboardInterrupt  # Half-trained guides cannot be compared fairly.
            test = data.take(rows)
            prediction = result.predict(test.x, draws, seed)
            outcomes.append(Trial(result, score_rows(prediction, test.labels, data.targets, level)))
    return outcomes, messages


def _named(guides: Any) -> dict[str, Mapping[str, Any]]:
    if not isinstance(guides, Mapping):
        guides = [guides] if isinstance(guides, str) or callable(guides) else list(guides)
        names = [_name_of(guide) for guide in guides]
        if len(set(names)) < len(names):
            raise ValueError(f"the guides' names {names} repeat; pass a mapping of name to guide")
        guides = dict(zip(names, guides, strict=True))
    if not guides:
        raise ValueError("guides is empty: name at least one")
    return {str(n): g if isinstance(g, Mapping) else {"guide": g} for n, g in guides.items()}


def _name_of(guide: Any) -> str:
    return str(getattr(getattr(guide, "func", guide), "__name__", guide))


def _fitter(shared: Mapping[str, Any], own: Mapping[str, Any]) -> Fitter:
    if "guide" in shared:
        raise TypeError("compare takes guides=[...], not guide=")
    options = {**shared, **own}
    guide = own.get("guide", "dropout")
    # A class that takes a rate keeps the option, so that `Settings` refuses it in plain words.
    takes_rate = isinstance(guide, type) and issubclass(guide, AutoDropout)
    if "drop_rate" not in own and not (takes_rate or Settings(guide=guide).has_rates):
        options.pop("drop_rate", None)
    settings = {f.name: options.pop(f.name) for f in fields(Settings) if f.name in options}
    allowed = {"standardise", "device", "compile", "precision"}
    if unknown := sorted(set(options) - allowed):
        raise TypeError(f"compare got unknown keywords: {unknown}")
    return Fitter(Settings(**settings), **options)


def _common_kind(fitters: Mapping[str, Fitter]) -> Any:
    given = [f.settings.likelihood for f in fitters.values() if f.settings.likelihood is not None]
    if len(kinds := {as_likelihood(likelihood).kind for likelihood in given}) > 1:
        raise ValueError(
            f"the rows' likelihoods treat y in different ways ({', '.join(sorted(kinds))}), "
            "so their log densities cannot be compared"
        )
    return kinds.pop() if kinds else None


def _folds(data: Dataset, splits: int, seed: int) -> list[Array]:
    rows = len(data)
    if rows < 2 * splits:
        raise ValueError(f"{rows} rows are too few for {splits} splits: each needs two to test")
    return deal_folds(data.y, data.targets.kind, splits, seed)
