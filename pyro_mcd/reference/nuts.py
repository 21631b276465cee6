"""Pyro's NUTS on the very model that the guides approximate."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS
from pyro.ops.stats import effective_sample_size, split_gelman_rubin
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn

from pyro_mcd.guides.samples import SampleGuide, unflatten
from pyro_mcd.inference import compiler
from pyro_mcd.inference.loop import progress_bar, train
from pyro_mcd.inference.replica import Record, Replica, seeded, spawn_seed, threads
from pyro_mcd.inference.trainer import Engine
from pyro_mcd.models.batch import floats_as, take
from pyro_mcd.models.bnn import BNN
from pyro_mcd.models.likelihoods import LIKELIHOODS
from pyro_mcd.models.mlp import MLP
from pyro_mcd.models.slots import Slots
from pyro_mcd.notices import DivergenceError, notify
from pyro_mcd.predictive.draws import Member
from pyro_mcd.tuning.plan import LIKELIHOOD_OF_KIND
from pyro_mcd.tuning.problem import Problem
from pyro_mcd.tuning.settings import Settings

DEFAULTS = {"lengthscale": 1.0, "chains": 4, "samples": 200, "tree_depth": 7}
MAX_WEIGHTS, MAX_MULTIPLICATIONS = 10_000, 5e6
# The likelihood's parameters are logarithms. Each gets this spread around its starting value.
LIKELIHOOD_PRIOR_STD = 2.0
START = {"guide": "map", "steps": 1000, "batch_size": 128, "learning_rate": 0.01}
GRADIENTS_TO_COMPILE = 50_000
MAX_R_HAT, JUDGED_ROWS = 1.05, 100


@dataclass(frozen=True)
class Convergence:
    """Judged on the outputs at up to 100 training rows, since equivalent weights never mix.

    Attributes:
        r_hat: the largest split R-hat.
        effective_draws: the median effective sample size.
        divergences: how many kept transitions diverged.
    """

    r_hat: float
    effective_draws: float
    divergences: int

    @property
    def converged(self) -> bool:
        return self.r_hat <= MAX_R_HAT and not self.divergences


def with_defaults(given: Settings, problem: Problem) -> Settings:
    defaults: dict[str, Any] = DEFAULTS | {"likelihood": LIKELIHOOD_OF_KIND[problem.kind]}
    if given.net is None:
        defaults |= {"hidden": (50,), "activation": "relu"}
    return given.filled(defaults)


def check_nuts(given: Settings, problem: Problem) -> None:
    if problem.epochs is not None:
        raise ValueError("NUTS reads all the rows at every step, so it cannot take a DataLoader")
    if given.lengthscale == "learned":
        raise ValueError("NUTS needs a fixed prior: give lengthscale as numbers")
    model = _start(with_defaults(given, problem)).replica(problem, 0).model
    weights = sum(start.numel() for start in model.starts())
    cost = problem.size * (problem.survey.multiplications if problem.survey else weights)
    if weights > MAX_WEIGHTS or cost > MAX_MULTIPLICATIONS:
        raise ValueError(
            f"NUTS would not finish: it takes at most {MAX_WEIGHTS:,} weights, and "
            f"{MAX_MULTIPLICATIONS:,.0f} for weights × rows; these are {weights:,} and "
            f"{cost:,.0f}. Use a smaller network, or a sample of the rows."
        )
    built_in = type(model.likelihood) in LIKELIHOODS.values()
    if points := [n for n in _learned(model) if not (built_in and n.startswith("likelihood."))]:
        raise ValueError(
            f"NUTS needs a prior on every parameter, and {points} have none: freeze them"
        )


def sample(
    settings: Settings, problem: Problem, seed: int, engine: Engine, progress: bool | None
) -> tuple[Member, Record, Convergence]:
    """Each chain starts from its own short MAP fit, and warms up for as long as it samples."""
    assert settings.chains and settings.samples  # noqa: PT018
    clock, start = time.perf_counter(), _start(settings)
    chains = range(settings.chains)
    fits = [start.replica(problem, spawn_seed(seed, c), reset=c > 0) for c in chains]
    model = copy.deepcopy(fits[0].model).eval()
    records = train(fits, start.schedule, replace(engine, compile=False), progress=progress)
    if records[-1].interrupted:
        raise KeyboardInterrupt
    if failures := [record.failure for record in records if record.failure]:
        raise DivergenceError(f"The fit that starts NUTS diverged: {failures[0]}.")
    with (
        threads(1),
        pyro.validation_enabled(False),
        poutine.block(),
        torch.enable_grad(),
        progress_bar(2 * settings.samples * settings.chains, "NUTS", progress) as bar,
    ):
        potential = _Potential(copy.deepcopy(model).double(), problem)
        starts = [_flat_start(fit) for fit in fits]
        compile_seconds = potential.accelerate(starts[0], settings, engine)
        runs = [_chain(potential, starts[c], settings, spawn_seed(seed, c, 1), bar) for c in chains]
    values = torch.stack([draws for draws, _ in runs]).to(problem.like)
    guide = SampleGuide(values, potential.shapes)
    for name, mean in unflatten(values.mean((0, 1)), guide.shapes).items():
        model.get_parameter(name).data.copy_(mean)
    convergence = _judge(model, guide, problem, sum(divergences for _, divergences in runs))
    seconds = time.perf_counter() - clock - compile_seconds
    return (
        Member(model, guide),
        Record(np.empty((0, 2)), "nuts", seconds, compile_seconds),
        convergence,
    )


def _start(settings: Settings) -> Settings:
    return replace(settings, **START, chains=None, samples=None, tree_depth=None)  # type: ignore[arg-type]


def _learned(model: BNN) -> dict[str, Tensor]:
    return {name: value for name, value in model.named_parameters() if value.requires_grad}


def _flat_start(fit: Replica) -> Tensor:
    tensors = [*fit.guide.parameters(), *_learned(fit.model).values()]
    return nn.utils.parameters_to_vector(tensors).detach().double()


class _Potential:
    """−log p(weights, data) of the Pyro model and its gradient, for one flat vector."""

    def __init__(self, model: BNN, problem: Problem) -> None:
        learned = _learned(model)
        named = dict(zip(model.sites, model.starts(), strict=True)) | learned
        self.shapes = {name: tuple(tensor.shape) for name, tensor in named.items()}
        self._model, self._slots = model, Slots(model, learned.values())
        self._centres = {name: value.detach().clone() for name, value in learned.items()}
        self._x: Any = floats_as(problem.x, torch.float64)
        self._y: Any = floats_as(problem.y, torch.float64)
        self._run: Callable[[Tensor], Tensor] = lambda flat: self._with_gradient(
            flat, self._x, self._y
        )

    def __call__(self, point: dict[str, Tensor]) -> Tensor:
        return _Precomputed.apply(point["flat"], self._run)

    def _with_gradient(self, flat: Tensor, x: Any, y: Any) -> Tensor:
        with torch.enable_grad():
            leaf = flat.detach().requires_grad_()
            values = unflatten(leaf, self.shapes)
            learned = {name: values.pop(name) for name in self._centres}
            with self._slots.holding(list(learned.values())):
                trace = poutine.trace(poutine.condition(self._model, values)).get_trace(x, y)
            sites = [s for s in trace.nodes.values() if s["type"] == "sample"]
            terms = [-s["fn"].log_prob(s["value"]).sum() for s in sites if not site_is_subsample(s)]
            terms += [
                ((value - self._centres[name]) / LIKELIHOOD_PRIOR_STD).square().sum() / 2
                for name, value in learned.items()
            ]
            energy = torch.stack(terms).sum()
            return torch.cat([energy.detach()[None], *torch.autograd.grad(energy, leaf)])

    def accelerate(self, flat: Tensor, settings: Settings, engine: Engine) -> float:
        """Trace and compile as a training step would be. Returns the seconds that it took."""
        ours = type(self._model.net) is MLP and type(self._model.likelihood) in LIKELIHOODS.values()
        if not (engine.compile is True or (engine.compile and ours)) or not isinstance(
            self._x, Tensor
        ):
            return 0.0
        assert settings.chains and settings.samples and settings.tree_depth  # noqa: PT018
        gradients = 2 * settings.chains * settings.samples * 2**settings.tree_depth
        clock, inputs = time.perf_counter(), [flat, self._x, self._y]
        graph = compiler.trace(self._with_gradient, inputs, None)
        run: Any = graph.forward
        pays = engine.compile is True or gradients >= GRADIENTS_TO_COMPILE
        if pays and flat.is_cpu and compiler.has_compiler():
            run = compiler.compile_graph(graph, inputs)
        self._run = lambda flat: run(flat, self._x, self._y)
        return time.perf_counter() - clock


class _Precomputed(torch.autograd.Function):
    """Hands Pyro a gradient that was worked out with the value."""

    @staticmethod
    def forward(context: Any, flat: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        result = run(flat.detach())
        context.gradient = result[1:]
        return result[0].clone()

    @staticmethod
    def backward(context: Any, *weights: Tensor) -> tuple[Tensor, None]:
        return weights[0] * context.gradient, None


def _chain(
    potential: _Potential, start: Tensor, settings: Settings, seed: int, bar: Any
) -> tuple[Tensor, int]:
    kernel = NUTS(potential_fn=potential, step_size=0.01, max_tree_depth=settings.tree_depth)
    run = MCMC(
        kernel,
        settings.samples,
        initial_params={"flat": start},
        hook_fn=lambda *_: bar.update(),
        disable_progbar=True,
    )
    with seeded(seed, start.device):
        run.run()
    return run.get_samples()["flat"], len(run._diagnostics[0]["divergences"])


def _judge(model: BNN, guide: SampleGuide, problem: Problem, divergences: int) -> Convergence:
    x = take(problem.x, slice(None, None, -(-problem.size // JUDGED_ROWS)))
    with torch.no_grad():
        draws = (unflatten(chain, guide.shapes) for chain in guide.values)
        outputs = torch.stack([model.outputs([d[site] for site in model.sites], x) for d in draws])
    outputs = outputs.log_softmax(-1) if problem.kind == "class" else outputs
    outputs = outputs.cpu().double()
    r_hat = float(split_gelman_rubin(outputs).nan_to_num(np.inf).max())
    convergence = Convergence(r_hat, float(effective_sample_size(outputs).median()), divergences)
    if not convergence.converged:
        notify(
            f"NUTS has not converged: R-hat on its predictions is up to {r_hat:.2f} (at most "
            f"{MAX_R_HAT} is wanted), with {divergences} divergences. Take it as a rough "
            "reference, or raise samples and tree_depth."
        )
    return convergence
