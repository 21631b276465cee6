"""Fitting and scoring every guide on every split."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from joblib import Parallel, delayed, effective_n_jobs
from torch.utils.data import DataLoader

from pyro_mcd._utils.checks import check_count
from pyro_mcd._utils.devices import card_for, on_cpu
from pyro_mcd._utils.global_state import spawn_seed, threads
from pyro_mcd._utils.notices import DivergenceError, collected_notices, notify
from pyro_mcd._utils.progress import progress_bar
from pyro_mcd._utils.turns import in_turn
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.as_given import AsGiven
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.reading import read_rows
from pyro_mcd.evaluation.neighbours import joint_scores
from pyro_mcd.evaluation.rows import MODEL, SETTINGS, TARGET, Fitted, Fold, Row, row_of
from pyro_mcd.evaluation.splits import Split
from pyro_mcd.fitting.fitter import Fitter
from pyro_mcd.models.rows import REGISTERED
from pyro_mcd.predictive.scores import score_rows
from pyro_mcd.tuning.candidates import free_settings

# Untuned splits train together as replicas; a tuned one has replicas enough of its own. The
# grouping is fixed, so that results do not depend on the number of workers.
SPLITS_PER_JOB = 8


class Trial(NamedTuple):
    """One guide on one split: its fit, each held-out row's scores, and `JointScores.gain`."""

    fitted: Fitted
    scores: dict[str, Array]
    joint_gain: float


Outcomes = dict[str, list[Trial | DivergenceError]]


def set_up(
    asked: Mapping[str, Mapping[str, Any]], shared: Mapping[str, Any], x: Any, y: Any, **about: Any
) -> tuple[dict[str, Row], Dataset]:
    """The rows of a comparison, and its data. `about` has `fit`'s keywords about the data."""
    if "guide" in shared:
        raise TypeError("compare takes guides=[...], not guide=")
    if isinstance(x, DataLoader):
        raise ValueError("a comparison splits the rows, so it needs arrays and not a DataLoader")
    rows = {name: row_of(own, shared) for name, own in asked.items()}
    usable = {key for row in rows.values() for key in (MODEL + TARGET if row.train else row.usable)}
    if idle := [key for key in SETTINGS - usable if shared.get(key) is not None]:
        raise ValueError(f"{min(idle)} has no meaning for any of these guides")
    kinds = sorted({row.settings.kind for row in rows.values() if row.settings.kind})
    # Those whose own code has most to say of the rows come first.
    first = min(rows.values(), key=lambda r: (r.settings.model is None, r.settings.net is None))
    reader = first.fitter.reader
    if len(kinds) < 2:
        options = reader.options._replace(kind=next(iter(kinds), None))
        with in_turn():
            data = read_rows(x, y, replace(reader, options=options), **about)
    if len(kinds) > 1 or len(kinds := sorted({*kinds, data.targets.kind})) > 1:
        raise ValueError(
            f"the rows treat y in different ways ({', '.join(kinds)}), so their log densities "
            "cannot be compared"
        )
    given = AsGiven.of(x, y, **about) if any(row.train for row in rows.values()) else None
    return {n: replace(row, given=given) if row.train else row for n, row in rows.items()}, data


def run(
    rows: Mapping[str, Row], data: Dataset, splits: Sequence[Split], options: Mapping[str, Any]
) -> tuple[Outcomes, list[str]]:
    """And the notices. `options` has `compare`'s draws, level, seed, n_jobs and progress."""
    n_jobs, progress = options["n_jobs"], options["progress"]
    check_count("draws", options["draws"])
    folds = [(split, spawn_seed(options["seed"], number)) for number, split in enumerate(splits)]
    jobs, workers = [], effective_n_jobs(n_jobs)
    with in_turn(), collected_notices():  # The fits themselves repeat these.
        largest = data.training(max((split.train for split in splits), key=len))
        for name, row in rows.items():
            if not row.train:  # What cannot be fitted is refused before any work.
                row.fitter.problem(largest, options["seed"])
            alone = row.method != "svi" or free_settings(row.settings, data.targets.kind == "real")
            size = 1 if alone else SPLITS_PER_JOB
            inner = replace(row.fitter.options, progress=progress if workers == 1 else False)
            row = replace(row, fitter=Fitter(row.settings, inner))
            jobs += [(at, name, row, folds[at : at + size]) for at in range(0, len(folds), size)]
    # Alternating the guides lets workers compile different steps at the same time.
    jobs.sort(key=lambda job: job[0])
    share = max(1, torch.get_num_threads() // workers)
    # The rows go by pipe: joblib would else write them to a folder that may be small or full.
    done = Parallel(n_jobs=n_jobs, return_as="generator", max_nbytes=None)(
        delayed(_run_job)(row, data, part, options)
        if workers == 1
        else delayed(_run_in_worker)(number, dict(REGISTERED), share, row, data, part, options)
        for number, (_, _, row, part) in enumerate(jobs)
    )
    results: Outcomes = {name: [] for name in rows}
    notices: dict[str, None] = {}
    with progress_bar(len(rows) * len(splits), "compare", progress, unit="fit") as bar:
        for (outcomes, messages), (_, name, *_) in zip(done, jobs, strict=True):
            results[name] += outcomes
            notices |= dict.fromkeys(f"{name}: {message}" for message in messages)
            bar.update(len(outcomes))
    for message in notices:
        notify(message)
    return results, list(notices)


def _run_in_worker(
    number: int, registered: Mapping[type, Any], thread_count: int, row: Row, *job: Any
) -> Any:
    """A worker has no registered layers, shares its machine, and may have a GPU that we lack."""
    REGISTERED.update(registered)
    has_gpus = row.fitter.options.device != "cpu" and torch.cuda.is_available()
    with in_turn(), threads(thread_count), card_for(number) if has_gpus else nullcontext():
        results = _run_job(row, *job)
        return on_cpu(results) if has_gpus else results


def _run_job(
    row: Row, data: Dataset, folds: Sequence[Fold], options: Mapping[str, Any]
) -> tuple[list[Trial | DivergenceError], list[str]]:
    """Fit and score some splits. The notices are returned, since no one sees a worker's."""
    outcomes: list[Trial | DivergenceError] = []
    with in_turn(), collected_notices() as messages:
        for fitted, (split, seed) in zip(row.fits(data, folds), folds, strict=True):
            if isinstance(fitted, DivergenceError):
                outcomes.append(fitted)
                continue
            test, posterior = data.take(split.test), fitted.posterior

            def predict(some: Dataset, posterior: Any = posterior, seed: int = seed) -> Any:
                with collected_notices():  # Held-out rows are bound to hold the odd new category.
                    return posterior.predict(row.inputs(some), options["draws"], seed)

            prediction = predict(test)
            scores = score_rows(prediction, test.labels, posterior.targets, options["level"])
            joint = joint_scores(predict, prediction, test, scores["log_density"])
            scores["joint_log_density"] = joint.by_row
            weights = {} if test.weights is None else {"weight": test.weights.numpy()}
            outcomes.append(Trial(fitted, scores | weights, joint.gain))
    return outcomes, messages
