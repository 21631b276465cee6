"""`compare`: which guide should I use?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from joblib import Parallel, delayed, effective_n_jobs
from torch.utils.data import DataLoader

from pyro_mcd.checks import check_count, check_fraction
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.pairing import split_off
from pyro_mcd.diagnostics.comparison import Comparison, Trial
from pyro_mcd.diagnostics.splits import Split, make_splits
from pyro_mcd.guides.auto import AutoDropout
from pyro_mcd.inference.loop import progress_bar
from pyro_mcd.inference.replica import PYRO_LOCK, spawn_seed
from pyro_mcd.models.rows import REGISTERED
from pyro_mcd.notices import DivergenceError, collected_notices, notify
from pyro_mcd.posterior.fitter import Fitter, Task
from pyro_mcd.predictive.scores import score_rows
from pyro_mcd.tuning.candidates import free_settings
from pyro_mcd.tuning.settings import Guide, Settings, name_of, takes

# Untuned splits train together as replicas; a tuned one has replicas enough of its own. The
# grouping is fixed, so that results do not depend on the number of workers.
SPLITS_PER_JOB = 8
_SETTINGS = {field.name for field in fields(Settings)}
_RUNNING = {"standardise", "device", "compile", "precision"}

Guides = Sequence[Guide] | Mapping[str, Guide | Mapping[str, Any]]
Outcome = Trial | DivergenceError


def compare(
    x: Any,
    y: Any,
    guides: Guides = ("dropout", "mean-field"),
    *,
    splits: Any = 5,
    groups: Any = None,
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
        splits: how many folds, which are stratified by class; or a splitter, such as `GapSplit()`
            or scikit-learn's `TimeSeriesSplit()`; or pairs of training and test positions.
        groups: a label for each row, or the name of a column of them, which is then no input.
            Rows with one label stay on one side of every split.
        draws: posterior draws per prediction.
        level: the probability of the intervals whose coverage and width are reported.
        seed: fixes the splits and every fit.
        n_jobs: joblib workers. Under `joblib.parallel_config("dask")`, they are a cluster's.
        progress: whether to show bars; by default, in terminals and notebooks.
        options: keywords of `fit`, which go to every row that has a use for them.
    """
    check_fraction("level", level)
    rivals = Rivals.of(guides, options)
    x, groups = split_off(x, groups)
    with collected_notices() as notices:
        data = rivals.dataset(x, y)
    for message in notices:
        notify(message)
    made = make_splits(splits, x, data, groups, check_count("seed", seed, minimum=0))
    comparison = rivals.run(data, made, draws, level, seed, n_jobs, progress)
    comparison.notices[:0] = notices
    described = splits if isinstance(splits, int) or hasattr(splits, "split") else "given rows"
    comparison.options |= {"splits": described, "grouped": groups is not None}
    return comparison


@dataclass(frozen=True)
class Rivals:
    """How each row of a comparison is fitted, and the keywords that said so."""

    fitters: dict[str, Fitter]
    asked: dict[str, Any]

    @classmethod
    def of(cls, guides: Guides, shared: Mapping[str, Any]) -> Self:
        if "guide" in shared:
            raise TypeError("compare takes guides=[...], not guide=")
        named = _named(guides)
        fitters = {name: _fitter(shared, own) for name, own in named.items()}
        for setting in _SETTINGS & {name for name, value in shared.items() if value is not None}:
            if not any(takes(fitter.settings.guide, setting) for fitter in fitters.values()):
                raise ValueError(f"{setting} has no meaning for any of these guides")
        asked = {}
        for name, fitter in fitters.items():
            given = fitter.settings.shown() | {
                key: getattr(fitter, key) for key in sorted(_RUNNING)
            }
            asked[name] = {key: value for key, value in given.items() if value is not None}
        return cls(fitters, asked)

    def dataset(self, x: Any, y: Any) -> Dataset:
        if isinstance(x, DataLoader):
            raise ValueError(
                "a comparison splits the rows, so it needs arrays and not a DataLoader"
            )
        settings = [fitter.settings for fitter in self.fitters.values()]
        if len(kinds := {each.kind for each in settings if each.kind is not None}) > 1:
            raise ValueError(
                f"the rows' likelihoods treat y in different ways ({', '.join(sorted(kinds))}), "
                "so their log densities cannot be compared"
            )
        net = next((each.net for each in settings if each.net is not None), None)
        return Dataset.of(x, y, kinds.pop() if kinds else None, net)

    def run(
        self,
        data: Dataset,
        splits: Sequence[Split],
        draws: int,
        level: float,
        seed: int,
        n_jobs: int | None,
        progress: bool | None,
    ) -> Comparison:
        check_count("draws", draws)
        with collected_notices():  # The fits themselves repeat these.
            largest = data.training(max((split.train for split in splits), key=len))
            for fitter in self.fitters.values():
                fitter.check(largest)
        folds = [(split, spawn_seed(seed, number)) for number, split in enumerate(splits)]
        jobs = []
        for name, fitter in self.fitters.items():
            alone = fitter.is_reference or free_settings(
                fitter.settings, data.targets.kind == "real"
            )
            size = 1 if alone else SPLITS_PER_JOB
            jobs += [(at, name, folds[at : at + size]) for at in range(0, len(folds), size)]
        # Alternating the guides lets workers compile different steps at the same time.
        jobs.sort(key=lambda job: job[0])
        run = Parallel(n_jobs=n_jobs, return_as="generator")
        inner = progress if effective_n_jobs(n_jobs) == 1 else False
        fitters = {name: replace(fitter, progress=inner) for name, fitter in self.fitters.items()}
        calls = (
            delayed(_run_job)(fitters[name], data, part, draws, level, dict(REGISTERED))
            for _, name, part in jobs
        )
        results: dict[str, list[Outcome]] = {name: [] for name in fitters}
        notices: dict[str, None] = {}
        with progress_bar(len(fitters) * len(splits), "compare", progress, unit="fit") as bar:
            for (outcomes, messages), (_, name, _) in zip(run(calls), jobs, strict=True):
                results[name] += outcomes
                notices |= dict.fromkeys(f"{name}: {message}" for message in messages)
                bar.update(len(outcomes))
        for message in notices:
            notify(message)
        options = {"guides": self.asked, "draws": draws, "level": level, "seed": seed}
        return Comparison(results, data, splits, list(notices), options)


def _run_job(
    fitter: Fitter,
    data: Dataset,
    folds: Sequence[tuple[Split, int]],
    draws: int,
    level: float,
    registered: Mapping[type, Any],
) -> tuple[list[Outcome], list[str]]:
    """Fit and score some splits. A worker has no registered layers, and no one sees its notices."""
    REGISTERED.update(registered)
    with PYRO_LOCK, collected_notices() as messages:
        tasks = [Task(data.training(split.train), seed) for split, seed in folds]
        outcomes: list[Outcome] = []
        for result, (split, seed) in zip(fitter.fit_each(tasks), folds, strict=False):
            if isinstance(result, DivergenceError):
                outcomes.append(result)
                continue
            if result.interrupted:
                raise KeyboardInterrupt  # Half-trained guides cannot be compared fairly.
            test = data.take(split.test)
            with collected_notices():  # Held-out rows are bound to hold the odd new category.
                prediction = result.predict(test.rows, draws, seed)
            outcomes.append(Trial(result, score_rows(prediction, test.labels, data.targets, level)))
    return outcomes, messages


def _named(guides: Any) -> dict[str, Mapping[str, Any]]:
    if not isinstance(guides, Mapping):
        guides = [guides] if isinstance(guides, str) or callable(guides) else list(guides)
        names = [guide if isinstance(guide, str) else name_of(guide) for guide in guides]
        if len(set(names)) < len(names):
            raise ValueError(f"the guides' names {names} repeat; pass a mapping of name to guide")
        guides = dict(zip(names, guides, strict=True))
    if not guides:
        raise ValueError("guides is empty: name at least one")
    return {str(n): g if isinstance(g, Mapping) else {"guide": g} for n, g in guides.items()}


def _fitter(shared: Mapping[str, Any], own: Mapping[str, Any]) -> Fitter:
    if unknown := sorted({*shared, *own} - _SETTINGS - _RUNNING):
        raise TypeError(f"compare got unknown keywords: {unknown}")
    guide = own.get("guide", "dropout")
    # A class that takes a rate keeps the option, so that `Settings` refuses it in plain words.
    rated = isinstance(guide, type) and issubclass(guide, AutoDropout)
    kept = _RUNNING | {
        name for name in _SETTINGS if takes(guide, name) or (rated and name == "drop_rate")
    }
    options = {name: value for name, value in shared.items() if name in kept} | dict(own)
    settings = {name: options.pop(name) for name in _SETTINGS & set(options)}
    return Fitter(Settings(**settings), **options)
