"""The Gaussian process's hyperparameters, moments and draws."""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Normal

from pyro_mcd.data.problem import Problem
from pyro_mcd.data.tables.unknown import Filled
from pyro_mcd.likelihoods.location_scale import NOISE_FLOOR
from pyro_mcd.methods.gp.kernel import augmented, covariance, variance
from pyro_mcd.models.log_likelihood import LogLikelihood
from pyro_mcd.models.units import Scaling
from pyro_mcd.predictive.joint import Coupling
from pyro_mcd.predictive.mixture import Mixture
from pyro_mcd.predictive.ready_block import ReadyBlock
from pyro_mcd.settings.settings import Settings

MAX_JOINT_ROWS = 8000
MAX_ITERATIONS = 60
_BLOCK_ROWS = 256


class Hyperparameters(NamedTuple):
    """Of k = output_std² · network_kernel(lengthscale, bias_std) + 1, on the standardised data."""

    lengthscale: Any
    bias_std: Any
    output_std: Any
    noise_std: Any


_BOUNDS = Hyperparameters((1e-2, 1e3), (1e-2, 1e2), (1e-2, 1e2), (10 * NOISE_FLOOR, 10.0))


@dataclass(frozen=True, eq=False)
class Process:
    """One target column's GP, given the standardised rows that have it, in float64."""

    x: Tensor
    y: Tensor
    activation: str
    hyperparameters: Hyperparameters

    @classmethod
    def fitted(cls, x: Tensor, y: Tensor, activation: str, **fixed: float) -> Self:
        """With the hyperparameters that maximise the marginal likelihood, but for those fixed."""
        from scipy.optimize import minimize

        free = [name for name in Hyperparameters._fields if name not in fixed]

        def at(values: Any) -> Hyperparameters:
            return Hyperparameters(**fixed, **dict(zip(free, values, strict=True)))

        def loss(logs: Any) -> tuple[float, Any]:
            leaf = torch.tensor(logs, requires_grad=True)
            process = cls(x, y, activation, at(np.exp(logs).tolist()))
            alpha, inverse = process._alpha, torch.cholesky_inverse(process._factor)
            slope = (inverse - torch.outer(alpha, alpha)) / 2
            # Block by block, since a whole kernel's graph would not fit in memory.
            for block, slopes in zip(x.split(_BLOCK_ROWS), slope.split(_BLOCK_ROWS), strict=True):
                cls(x, y, activation, at(leaf.exp())).kernel(block, x).backward(slopes)
            if "noise_std" in free:
                (at(leaf.exp()).noise_std ** 2 * slope.trace()).backward()
            assert leaf.grad is not None
            return -process.log_marginal_likelihood / len(x), leaf.grad.numpy() / len(x)

        # The marginal likelihood often has one peak that explains the data as noise.
        starts = [
            Hyperparameters(math.sqrt(x.shape[1]), 1.0, 1.0, 0.3),
            Hyperparameters(0.5, 2.0, 2.0, 0.05),
        ]
        bounds = [np.log(getattr(_BOUNDS, name)) for name in free]
        options = {"maxiter": MAX_ITERATIONS, "ftol": 1e-7}
        with torch.enable_grad():
            results = [
                minimize(loss, logs, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
                for logs in (np.log([getattr(start, name) for name in free]) for start in starts)
            ]
        best = min(results, key=lambda result: result.fun)
        return cls(x, y, activation, at(np.exp(best.x).tolist()))

    def kernel(self, first: Tensor, second: Tensor | None = None) -> Tensor:
        """Between two sets of rows or, given one, its diagonal. The 1 is the output's bias."""
        lengthscale, bias_std, output_std, _ = self.hyperparameters
        u = augmented(first, lengthscale, bias_std)
        if second is None:
            return output_std**2 * variance(u, self.activation) + 1
        v = augmented(second, lengthscale, bias_std)
        return output_std**2 * covariance(u, v, self.activation) + 1

    @cached_property
    def _factor(self) -> Tensor:
        matrix = torch.cat([self.kernel(block, self.x) for block in self.x.split(_BLOCK_ROWS)])
        matrix.diagonal().add_(self.hyperparameters.noise_std**2)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if failed:
            raise ValueError("the GP's kernel is singular: standardise the data, or lower tau")
        return factor

    @cached_property
    def _alpha(self) -> Tensor:
        return self.solve(self.y.unsqueeze(1)).squeeze(1)

    def solve(self, columns: Tensor) -> Tensor:
        """(K + σ² I)⁻¹ times these."""
        return torch.cholesky_solve(columns, self._factor)

    @property
    def log_marginal_likelihood(self) -> float:
        fit, volume = self.y @ self._alpha / 2, self._factor.diagonal().log().sum()
        return -float(fit + volume) - len(self.y) * math.log(2 * math.pi) / 2

    def moments(self, x: Tensor, *, prior: bool, joint: bool) -> tuple[Tensor, Tensor]:
        """The function's mean at `x`, and its covariance if `joint`, or else its variance."""
        spread = self.kernel(x, x if joint else None)
        if prior:
            return x.new_zeros(len(x)), spread
        cross = self.kernel(self.x, x)
        reduced = torch.linalg.solve_triangular(self._factor, cross, upper=False)
        explained = reduced.T @ reduced if joint else reduced.square().sum(0)
        return self._alpha @ cross, spread - explained


def known_rows(x: Tensor, column: Tensor) -> tuple[Tensor, Tensor]:
    known = ~column.isnan()
    return (x, column) if known.all() else (x[known], column[known])


@dataclass(frozen=True, eq=False)
class GaussianProcess:
    """An independent `Process` for each target column, the standardised rows, and their units."""

    processes: list[Process]
    x: Tensor
    y: Tensor
    x_scaling: Scaling
    y_scaling: Scaling

    @classmethod
    def fitted(cls, settings: Settings, problem: Problem) -> Self:
        x_scaling, y_scaling = problem.x_scaling or Scaling.unchanged(), problem.y_scaling
        assert isinstance(problem.data.x, Tensor)
        x, y = x_scaling.apply(problem.data.x), y_scaling.apply(problem.data.y)
        tau = getattr(settings.likelihood, "fixed_tau", None)
        processes = []
        stds = torch.tensor(tau or 1, dtype=torch.float64) ** -0.5 / y_scaling.unit
        for column, std in zip(y.T, stds.expand(y.shape[1]).tolist(), strict=True):
            fixed = {} if tau is None else {"noise_std": std}
            if isinstance(settings.lengthscale, float | int):
                fixed["lengthscale"] = settings.lengthscale
            rows = known_rows(x, column)
            processes.append(Process.fitted(*rows, settings.activation or "relu", **fixed))
        return cls(processes, x, y, x_scaling, y_scaling)

    @property
    def log_marginal_likelihood(self) -> float:
        """In the user's units."""
        jacobian = float((~self.y.isnan() * self.y_scaling.unit.log()).sum())
        return sum(process.log_marginal_likelihood for process in self.processes) - jacobian

    @property
    def noise_std(self) -> Tensor:
        stds = [process.hyperparameters.noise_std for process in self.processes]
        return self.y_scaling.unit.new_tensor(stds) * self.y_scaling.unit


@dataclass(frozen=True, eq=False)
class ProcessDraws:
    """A GP's counterpart of `Draws`."""

    gp: GaussianProcess
    count: int
    seed: int
    prior: bool

    def blocks(self, chunks: Iterable[Any], columns: int, together: bool) -> Iterator[ReadyBlock]:
        """One block of all the rows, so that each draw is one function of them."""
        x = self.gp.x_scaling.apply(torch.cat(list(chunks)))
        yield ReadyBlock(slice(0, len(x)), _Exact(self, x), len(self.gp.processes))

    def with_own_rows(self, rows: Filled) -> Mixture:
        """A draw lies equally many standard deviations from the mean at all of its rows."""
        x = rows.by_draw
        distinct, places = x.flatten(0, 1).unique(dim=0, return_inverse=True)
        moments = self.marginals(self.gp.x_scaling.apply(distinct))
        mean, spread = (each[places.view(x.shape[:2])] for each in moments)
        generator = torch.Generator().manual_seed(self.seed)
        normal = torch.randn(self.count, 1, mean.shape[-1], generator=generator, dtype=x.dtype)
        return Mixture([Normal(mean + spread.sqrt() * normal, self.gp.noise_std)])

    def running(self, rows: int) -> AbstractContextManager[None]:
        return nullcontext()

    def chain_of_each(self) -> None:
        return None

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        def of(process: Process) -> Tensor:
            blocks = (
                process.moments(b, prior=self.prior, joint=False) for b in x.split(_BLOCK_ROWS)
            )
            return torch.cat([torch.stack(block) for block in blocks], 1)

        mean, spread = torch.stack([of(process) for process in self.gp.processes], -1)
        scaling = self.gp.y_scaling
        return scaling.centre + scaling.unit * mean, scaling.unit**2 * spread.clamp_min(0)

    def roots(self, x: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """By column: the mean and a root of the covariance at distinct rows, and x's among them."""
        if len(x) > MAX_JOINT_ROWS:
            raise ValueError(
                f"the GP draws functions at up to {MAX_JOINT_ROWS:,} rows, not {len(x):,}. "
                "Its mean, std, interval and log_prob have no such limit."
            )
        distinct, places = x.unique(dim=0, return_inverse=True)
        for process in self.gp.processes:
            mean, spread = process.moments(distinct, prior=self.prior, joint=True)
            # Unlike a Cholesky factor, this root exists for the singular matrix of close rows.
            values, vectors = torch.linalg.eigh(spread)
            yield mean, vectors * values.clamp_min(0).sqrt(), places

    def functions(self, x: Tensor) -> Tensor:
        generator, columns = torch.Generator().manual_seed(self.seed), []
        for mean, root, places in self.roots(x):
            normal = torch.randn(self.count, len(mean), generator=generator, dtype=x.dtype)
            columns.append((mean + normal @ root.T)[:, places])
        scaling = self.gp.y_scaling
        return scaling.centre + scaling.unit * torch.stack(columns, -1)


class _Exact(Mixture):
    """Moments, densities and quantiles are those of one Gaussian. Only draws are sampled."""

    def __init__(self, draws: ProcessDraws, x: Tensor) -> None:
        self._draws, self._x, self._noise = draws, x, draws.gp.noise_std
        self._mean, self._variance = draws.marginals(x)
        self._whole = Normal(self._mean[None], (self._variance + self._noise**2).sqrt()[None])
        super().__init__([self._whole])

    @cached_property
    def _drawn(self) -> Mixture:
        return Mixture([Normal(self._draws.functions(self._x), self._noise)])

    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._mean, self._variance, (self._noise**2).expand_as(self._mean)

    def log_prob(self, targets: LogLikelihood) -> Tensor:
        return targets.by_element(self._whole)[0].sum(-1)

    def joint_terms(self, targets: LogLikelihood) -> list[Tensor]:
        roots = torch.stack([root[places].T for _, root, places in self._draws.roots(self._x)], -1)
        coupling = Coupling.of(Normal(0.0, self._noise), self._whole, Normal.cdf, roots, targets)
        return [self.log_prob(targets)[:, None], *coupling]

    def means(self) -> Tensor:
        return self._drawn.means()

    def log_likelihoods(self, targets: LogLikelihood) -> Tensor:
        return self._drawn.log_likelihoods(targets)

    def sample(self) -> Tensor:
        return self._drawn.sample()

    def sample_each_row(self) -> Tensor:
        return self._whole.sample((self._draws.count,))[:, 0]
