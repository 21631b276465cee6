"""The Gaussian process as a method."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd
from torch import Tensor, nn

from pyro_mcd._utils.checks import check_choice
from pyro_mcd._utils.limits import check_numbers
from pyro_mcd._utils.plain import Plain, Schema, Tensors
from pyro_mcd.data.problem import Problem
from pyro_mcd.inference.replica import Record
from pyro_mcd.inference.run import Run
from pyro_mcd.likelihoods.base import as_likelihood
from pyro_mcd.likelihoods.named import likelihood_name
from pyro_mcd.methods.base import Fit, check_exact
from pyro_mcd.methods.gp.functions import UNITS, ProcessFunctions
from pyro_mcd.methods.gp.kernel import FEATURES
from pyro_mcd.methods.gp.process import (
    GaussianProcess,
    Hyperparameters,
    Process,
    ProcessDraws,
    known_rows,
)
from pyro_mcd.models.units import Scaling
from pyro_mcd.settings.options import Options
from pyro_mcd.settings.settings import Settings

_SAVED = Schema(Hyperparameters, "lengthscale", "bias_std", "output_std", "noise_std")

# Time grows with the cube of the rows, and the tanh kernel costs many times the others.
MAX_ROWS = {"relu": 4000, "erf": 4000, "tanh": 1500}


def check(settings: Settings, problem: Problem, options: Options) -> None:
    check_exact(settings, problem, options)
    activation = settings.activation or "relu"
    check_choice("the GP's activation", activation, FEATURES)
    gaussian = likelihood_name(as_likelihood(settings.likelihood or "gaussian")) == "gaussian"
    if problem.kind != "real" or not gaussian:
        raise ValueError("the GP is exact only for real targets with a Gaussian likelihood")
    x = problem.data.x
    if problem.epochs or not (isinstance(x, Tensor) and x.dim() == 2 and x.is_floating_point()):
        raise ValueError("the GP needs x as one table of numbers")
    if (
        not isinstance(settings.lengthscale, float | int | None)
        and settings.lengthscale != "learned"
    ):
        raise ValueError("the GP has one lengthscale, so it cannot take one for each site")
    if problem.size > MAX_ROWS[activation]:
        raise ValueError(
            f"the {activation} GP takes at most {MAX_ROWS[activation]:,} training rows, since its "
            f"time grows with their cube; there are {problem.size:,}. Use a sample of them."
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class GPFit(Fit):
    """It has no weights, and so no members."""

    gp: GaussianProcess
    record: Record

    @property
    def records(self) -> list[Record]:
        return [self.record]

    def member(self, index: int = 0) -> NoReturn:
        raise AttributeError("the GP has no network, so it has no model, guide or weights")

    def draws(self, count: int, seed: int, prior: bool = False) -> ProcessDraws:
        return ProcessDraws(self.gp, count, seed, prior)

    def functions(self, count: int, seed: int) -> list[nn.Module]:
        check_numbers("the functions' weights", count, UNITS * len(self.gp.processes))
        return [ProcessFunctions(self.gp, count, seed)]

    def noise_precision(self) -> Tensor:
        return self.gp.noise_std**-2

    def standardised(self) -> dict[str, bool]:
        scalings = {"x": self.gp.x_scaling, "y": self.gp.y_scaling}
        return {name: bool((scaling.unit != 1).any()) for name, scaling in scalings.items()}

    def parameter_count(self) -> int:
        return len(Hyperparameters._fields) * len(self.gp.processes)

    def summary(self) -> pd.DataFrame:
        fitted = [process.hyperparameters for process in self.gp.processes]
        return pd.DataFrame(fitted, index=self.targets.names and list(self.targets.names))

    def log_marginal_likelihood(self) -> float:
        return self.gp.log_marginal_likelihood

    def trained_further(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("the GP is exact, so it cannot be trained further: fit it again")

    @classmethod
    def objective(cls, fits: Sequence[Self]) -> dict[str, float]:
        return {"log_marginal_likelihood": fmean(fit.log_marginal_likelihood() for fit in fits)}

    def saved_form(self) -> tuple[Plain, Tensors]:
        processes, tensors = self.gp.processes, {"gp/x": self.gp.x, "gp/y": self.gp.y.T}
        for name, scaling in (("x", self.gp.x_scaling), ("y", self.gp.y_scaling)):
            tensors |= {f"gp/{name}_centre": scaling.centre, f"gp/{name}_unit": scaling.unit}
            tensors |= (
                {} if scaling.compression is None else {f"gp/{name}_pull": scaling.compression}
            )
        return {"gp": [_SAVED.write(process.hyperparameters) for process in processes]}, tensors


def fit_each(settings: Settings, problems: Sequence[Problem], run: Run) -> list[GPFit]:
    settings = settings.filled({"activation": "relu"})
    return [_fit(settings, problem) for problem in problems]


def _fit(settings: Settings, problem: Problem) -> GPFit:
    clock, data = time.perf_counter(), problem.data
    gp = GaussianProcess.fitted(settings, problem)
    record = Record(np.empty((0, 2)), "exact", time.perf_counter() - clock, 0.0)
    return GPFit(
        settings=settings,
        inputs=data.inputs,
        targets=data.targets,
        record=record,
        members=[],
        gp=gp,
    )


def restore(common: Fit, records: list[Record], content: Plain, tensors: Tensors) -> GPFit:
    x, y = tensors["gp/x"], tensors["gp/y"]
    processes = [
        Process(*known_rows(x, column), str(common.settings.activation), _SAVED.read(values))
        for column, values in zip(y, content["gp"], strict=True)
    ]
    units = (
        Scaling(tensors[f"gp/{n}_centre"], tensors[f"gp/{n}_unit"], tensors.get(f"gp/{n}_pull"))
        for n in "xy"
    )
    return GPFit(**vars(common), gp=GaussianProcess(processes, x, y.T, *units), record=records[0])
