"""A scikit-learn estimator as a method, so that it can be compared with the guides."""

import inspect
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Normal

from pyro_mcd._utils.names import name_of
from pyro_mcd._utils.plain import Plain, Tensors
from pyro_mcd.data.problem import Problem
from pyro_mcd.data.tables.unknown import Filled
from pyro_mcd.data.targets import Targets
from pyro_mcd.inference.replica import Record
from pyro_mcd.methods.base import Fit, Run, check_exact
from pyro_mcd.models.base import OUTPUT_BUDGET
from pyro_mcd.models.hand_written.model import NoPriorDrawsError
from pyro_mcd.predictive.mixture import Mixture
from pyro_mcd.predictive.ready_block import ReadyBlock
from pyro_mcd.settings.options import Options
from pyro_mcd.settings.settings import Settings

# As in scikit-learn's log loss, since a forest often gives a class no probability at all.
LEAST_PROBABILITY = float(np.finfo(float).eps)


def check(settings: Settings, problem: Problem, options: Options) -> None:
    check_exact(settings, problem, options)
    estimator, name, data = settings.guide, name_of(settings.guide), problem.data
    if problem.epochs or not data.inputs.is_table:
        raise ValueError(f"{name} needs x as one table")
    if problem.kind == "count":
        raise ValueError(f"{name} gives no probabilities of counts, so it cannot be scored on them")
    if problem.kind == "real" and not _gives_spread(estimator):
        raise ValueError(f"y has numbers, so {name} needs a predict that takes return_std=True")
    if problem.kind != "real" and not hasattr(estimator, "predict_proba"):
        raise ValueError(
            f"y has classes, so {name} needs predict_proba. To regress whole numbers, give floats."
        )
    if data.has_gaps or (problem.kind == "binary" and problem.columns > 1):
        raise ValueError(f"{name} takes neither partly missing targets nor several labels a row")


def _gives_spread(estimator: Any) -> bool:
    if hasattr(estimator, "steps"):
        return _gives_spread(estimator.steps[-1][1])
    arguments = inspect.signature(getattr(estimator, "predict", lambda: None)).parameters.values()
    return any(each.name == "return_std" or each.kind is each.VAR_KEYWORD for each in arguments)


@dataclass(frozen=True, eq=False)
class EstimatorDraws:
    """A counterpart of `Draws`. They are all alike, since an estimator draws no functions."""

    estimator: Any
    targets: Targets
    count: int
    prior: bool

    def blocks(self, chunks: Iterable[Any], columns: int, together: bool) -> Iterator[ReadyBlock]:
        if self.prior:
            raise NoPriorDrawsError("an estimator has none")
        width, done = len(self._classes) if self.targets.kind == "class" else columns, 0
        for x in torch.cat(list(chunks)).split(1 + OUTPUT_BUDGET // (self.count * width)):
            own = self._at(x)
            mixture = Mixture([own.expand((self.count, *own.batch_shape))])
            yield ReadyBlock(slice(done, done := done + len(x)), mixture, width)

    def with_own_rows(self, rows: Filled) -> Mixture:
        return Mixture([own.expand((1, *own.batch_shape)) for own in map(self._at, rows.by_draw)])

    def running(self, rows: int) -> AbstractContextManager[None]:
        return nullcontext()

    def chain_of_each(self) -> None:
        return None

    @property
    def _classes(self) -> Any:
        return self.targets.classes

    def _at(self, x: Tensor) -> Any:
        return self._numbers(x) if self.targets.kind == "real" else self._labels(x)

    def _numbers(self, x: Tensor) -> Normal:
        found = self.estimator.predict(x.numpy(), return_std=True)
        name = name_of(self.estimator)
        if not isinstance(found, tuple):
            raise ValueError(f"{name}'s predict(return_std=True) did not give a mean and a spread")
        mean, std = (torch.tensor(np.asarray(each, float)).reshape(len(x), -1) for each in found)
        if not (mean.isfinite().all() and std.isfinite().all() and (std > 0).all()):
            raise ValueError(
                f"{name} gave a mean that is not finite, or a spread that is not above 0"
            )
        return Normal(mean, std)

    def _labels(self, x: Tensor) -> Categorical | Bernoulli:
        probs = np.zeros((len(x), len(self._classes)))
        probs[:, self.estimator.classes_] = self.estimator.predict_proba(x.numpy())
        return labels_with(torch.from_numpy(probs), self.targets)


def labels_with(probs: Tensor, targets: Targets) -> Categorical | Bernoulli:
    """The distribution of one label, from a probability for each class."""
    logits = probs.clamp_min(LEAST_PROBABILITY).log()
    if targets.kind == "class":
        return Categorical(logits=logits)
    return Bernoulli(logits=logits.diff())


@dataclass(frozen=True, eq=False, kw_only=True)
class EstimatorFit(Fit):
    estimator: Any
    record: Record

    @property
    def records(self) -> list[Record]:
        return [self.record]

    def member(self, index: int = 0) -> NoReturn:
        raise AttributeError("an estimator has no Pyro model, guide or weights")

    def draws(self, count: int, seed: int, prior: bool = False) -> EstimatorDraws:
        return EstimatorDraws(self.estimator, self.targets, count, prior)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(f"{name_of(self.estimator)} is scikit-learn's, and here it only predicts")

    functions = trained_further = with_curvature = saved_form = _refuse

    @classmethod
    def objective(cls, fits: Sequence[Self]) -> dict[str, float]:
        return {}


def fit_each(settings: Settings, problems: Sequence[Problem], run: Run) -> list[EstimatorFit]:
    return [_fit(settings, problem) for problem in problems]


def _fit(settings: Settings, problem: Problem) -> EstimatorFit:
    """A clone gets the encoded columns in their own units, and the classes as codes."""
    from sklearn.base import clone

    clock, data, estimator = time.perf_counter(), problem.data, clone(settings.guide)
    unseeded = (k for k, v in estimator.get_params().items() if v is None and "random_state" in k)
    estimator.set_params(**dict.fromkeys(unseeded, problem.seed))
    x, y = np.asarray(data.x), data.y.reshape(len(data), -1).squeeze(1).numpy()
    estimator.fit(x, y if problem.kind == "real" else y.astype(int))
    record = Record(np.empty((0, 2)), "estimator", time.perf_counter() - clock, 0.0)
    return EstimatorFit(
        settings=settings,
        inputs=data.inputs,
        targets=data.targets,
        members=[],
        estimator=estimator,
        record=record,
    )


def restore(common: Fit, records: list[Record], content: Plain, tensors: Tensors) -> NoReturn:
    raise ValueError("a model file cannot hold an estimator")
