"""Fitting and scoring every guide on every split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from joblib import Parallel, delayed, effective_n_jobs
from torch.utils.data import DataLoader

from pyro_mcd._utils.checks import check_count
from pyro_mcd._utils.global_state import spawn_seed, threads
from pyro_mcd._utils.names import name_of
from pyro_mcd._utils.notices import DivergenceError, collected_notices, notify
from pyro_mcd._utils.progress import progress_bar
from pyro_mcd._utils.turns import in_turn
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.reading import read_rows
from pyro_mcd.evaluation.neighbours import joint_scores
from pyro_mcd.evaluation.reference import settled, with_reference
from pyro_mcd.evaluation.results import Trial
from pyro_mcd.evaluation.splits import Split
from pyro_mcd.fitting.fitter import Fitter
from pyro_mcd.guides.named import is_estimator
from pyro_mcd.models.rows import REGISTERED
from pyro_mcd.predictive.scores import score_rows
from pyro_mcd.settings.keywords import names_of
from pyro_mcd.settings.options import Options
from pyro_mcd.settings.settings import Guide, Settings, has_curvature, takes
from pyro_mcd.tuning.candidates import free_settings

# Untuned splits train together as replicas; a tuned one has replicas enough of its own. The
# grouping is fixed, so that results do not depend on the number of workers.
SPLITS_PER_JOB = 8

# `compare` has a seed and a progress of its own, and the others are for a single fit.
_NOT_BY_ROW = {"seed", "progress", "distributed", "checkpoint", "checkpoint_seconds", "callback"}
_SETTINGS, _OPTIONS = names_of(Settings), names_of(Options) - _NOT_BY_ROW

Guides = Sequence[Guide] | Mapping[str, Guide | Mapping[str, Any]]
Outcome = Trial | DivergenceError


class Outcomes(NamedTuple):
    """The arguments of `Results`."""

    by_guide: dict[str, list[Outcome]]
    data: Dataset
    splits: Sequence[Split]
    notices: list[str]
    options: dict[str, Any]

    def on(self, splits: slice) -> "Outcomes":
        by_guide = {name: outcomes[splits] for name, outcomes in self.by_guide.items()}
        return self._replace(
            by_guide=by_guide, splits=self.splits[splits], options={**self.options}
        )


@dataclass(frozen=True)
class Experiment:
    """How each row of a comparison is fitted."""

    fitters: dict[str, Fitter]

    @classmethod
    def of(cls, guides: Guides, shared: Mapping[str, Any], reference: str | None = None) -> Self:
        if "guide" in shared:
            raise TypeError("compare takes guides=[...], not guide=")
        named = _named(guides) if reference is None else with_reference(_named(guides), reference)
        fitters = {name: _fitter(shared, own) for name, own in named.items()}
        for setting in _SETTINGS & {name for name, value in shared.items() if value is not None}:
            rows = [fitter.settings for fitter in fitters.values()]
            rows = [row for row in rows if row.curvature or not setting.startswith("curvature_")]
            if not any(takes(row.guide, setting) for row in rows):
                raise ValueError(f"{setting} has no meaning for any of these guides")
        return cls(fitters)

    @property
    def asked(self) -> dict[str, Any]:
        """The keywords that each row has."""
        asked = {}
        for name, fitter in self.fitters.items():
            given = fitter.settings.shown() | {
                key: getattr(fitter.options, key) for key in sorted(_OPTIONS)
            }
            asked[name] = {key: value for key, value in given.items() if value is not None}
        return asked

    def within_one_model(self, data: Dataset) -> Self:
        """With the network, the prior and the likelihood settled, so that no guide tunes them."""
        fitters = {
            name: replace(fitter, settings=settled(fitter.settings, data.targets.kind))
            for name, fitter in self.fitters.items()
        }
        return type(self)(fitters)

    def dataset(self, x: Any, y: Any, **about_rows: Any) -> Dataset:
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
        # Those whose own code or likelihood has most to say of the rows come first.
        reader = min(
            self.fitters.values(),
            key=lambda f: (f.settings.model is None, f.settings.net is None, not f.settings.kind),
        ).reader
        options = reader.options._replace(kind=next(iter(kinds), None))
        data = read_rows(x, y, replace(reader, options=options), **about_rows)
        if kinds - {data.targets.kind}:
            raise ValueError(
                f"the model treats y as {data.targets.kind} and a likelihood as {kinds.pop()}, "
                "so their log densities cannot be compared"
            )
        return data

    def run(
        self,
        data: Dataset,
        splits: Sequence[Split],
        draws: int,
        level: float,
        seed: int,
        n_jobs: int | None,
        progress: bool | None,
    ) -> Outcomes:
        check_count("draws", draws)
        with in_turn(), collected_notices():  # The fits themselves repeat these.
            largest = data.training(max((split.train for split in splits), key=len))
            for fitter in self.fitters.values():
                fitter.problem(largest, seed)
        folds = [(split, spawn_seed(seed, number)) for number, split in enumerate(splits)]
        jobs = []
        for name, fitter in self.fitters.items():
            alone = fitter.settings.traits.method != "svi" or free_settings(
                fitter.settings, data.targets.kind == "real"
            )
            size = 1 if alone else SPLITS_PER_JOB
            jobs += [(at, name, folds[at : at + size]) for at in range(0, len(folds), size)]
        # Alternating the guides lets workers compile different steps at the same time.
        jobs.sort(key=lambda job: job[0])
        # The rows go by pipe: joblib would else write them to a folder that may be small or full.
        run = Parallel(n_jobs=n_jobs, return_as="generator", max_nbytes=None)
        inner = progress if effective_n_jobs(n_jobs) == 1 else False
        share = max(1, torch.get_num_threads() // effective_n_jobs(n_jobs))
        fitters = {
            name: Fitter(fitter.settings, replace(fitter.options, progress=inner))
            for name, fitter in self.fitters.items()
        }
        calls = (
            delayed(_run_job)(fitters[name], data, part, draws, level, dict(REGISTERED), share)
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
        return Outcomes(results, data, splits, list(notices), options)


def _run_job(
    fitter: Fitter,
    data: Dataset,
    folds: Sequence[tuple[Split, int]],
    draws: int,
    level: float,
    registered: Mapping[type, Any],
    thread_count: int,
) -> tuple[list[Outcome], list[str]]:
    """Fit and score some splits. A worker has no registered layers, and no one sees its notices."""
    REGISTERED.update(registered)
    with in_turn(), threads(thread_count), collected_notices() as messages:
        problems = [fitter.problem(data.training(split.train), seed) for split, seed in folds]
        outcomes: list[Outcome] = []
        for result, (split, seed) in zip(fitter.fit_each(problems), folds, strict=False):
            if isinstance(result, DivergenceError):
                outcomes.append(result)
                continue
            if result.interrupted:
                raise KeyboardInterrupt  # Half-trained guides cannot be compared fairly.
            test = data.take(split.test)
            with collected_notices():  # Held-out rows are bound to hold the odd new category.
                prediction = result.predict(test.rows, draws, seed)
            scores = score_rows(prediction, test.labels, result.targets, level)
            weights = {} if test.weights is None else {"weight": test.weights.numpy()}
            joint = joint_scores(result, prediction, test, scores["log_density"], seed)
            scores["joint_log_density"] = joint.by_row
            outcomes.append(Trial(result, scores | weights, joint.gain))
    return outcomes, messages


def _named(guides: Any) -> dict[str, Mapping[str, Any]]:
    if not isinstance(guides, Mapping):
        is_one = isinstance(guides, str) or callable(guides) or is_estimator(guides)
        guides = [guides] if is_one else list(guides)
        names = [guide if isinstance(guide, str) else name_of(guide) for guide in guides]
        if len(set(names)) < len(names):
            raise ValueError(f"the guides' names {names} repeat; pass a mapping of name to guide")
        guides = dict(zip(names, guides, strict=True))
    if not guides:
        raise ValueError("guides is empty: name at least one")
    return {str(n): g if isinstance(g, Mapping) else {"guide": g} for n, g in guides.items()}


def _fitter(shared: Mapping[str, Any], own: Mapping[str, Any]) -> Fitter:
    if unknown := sorted({*shared, *own} - _SETTINGS - _OPTIONS):
        raise TypeError(f"compare got unknown keywords: {unknown}")
    guide = own.get("guide")
    kept = _OPTIONS | {name for name in _SETTINGS if takes(guide, name)}
    options = {name: value for name, value in shared.items() if name in kept} | dict(own)
    if not has_curvature(options):
        options = {k: v for k, v in options.items() if k in own or not k.startswith("curvature_")}
    return Fitter.of({"equal_budget": True} | options)
