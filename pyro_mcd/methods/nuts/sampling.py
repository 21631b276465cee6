"""Running the chains, and judging whether they have converged."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS
from pyro.ops.stats import effective_sample_size, split_gelman_rubin
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn

from pyro_mcd._utils.global_state import seeded, spawn_seed, threads
from pyro_mcd._utils.notices import DivergenceError, notify
from pyro_mcd._utils.progress import progress_bar
from pyro_mcd._utils.turns import give_way
from pyro_mcd.data.problem import Problem
from pyro_mcd.guides.samples import SampleGuide, unflatten
from pyro_mcd.inference.engine import compiler
from pyro_mcd.inference.engine.trainer import Engine
from pyro_mcd.inference.loop import train
from pyro_mcd.inference.replica import Record, Replica
from pyro_mcd.likelihoods.named import likelihood_name
from pyro_mcd.methods.base import MAX_R_HAT, Convergence
from pyro_mcd.models.batch import floats_as, take
from pyro_mcd.models.bindings import Bindings
from pyro_mcd.models.bnn import BNN
from pyro_mcd.models.layers import differentiable
from pyro_mcd.predictive.draws import Member
from pyro_mcd.settings.building import build_replica
from pyro_mcd.settings.settings import Settings

# The likelihood's parameters are logarithms. Each gets this spread around its starting value.
LIKELIHOOD_PRIOR_STD = 2.0
START = {"guide": "map", "steps": 1000, "batch_size": 128, "learning_rate": 0.01}
GRADIENTS_TO_COMPILE = 50_000
JUDGED_ROWS = 100


def sample(
    settings: Settings, problem: Problem, seed: int, engine: Engine, progress: bool | None
) -> tuple[Member, Record, Convergence]:
    """Each chain starts from its own short MAP fit, and warms up for as long as it samples."""
    assert settings.chains and settings.samples  # noqa: PT018
    clock, start = time.perf_counter(), map_settings(settings)
    chains = range(settings.chains)
    fits = [build_replica(start, problem, spawn_seed(seed, c), reset=c > 0) for c in chains]
    model = copy.deepcopy(fits[0].model).eval()
    records = train(fits, start.schedule, replace(engine, compile=False), progress=progress)
    if records[-1].interrupted:
        raise KeyboardInterrupt
    if failures := [record.failure for record in records if record.failure]:
        raise DivergenceError(f"The fit that starts NUTS diverged: {failures[0]}.")
    runs = []
    with progress_bar(2 * settings.samples * settings.chains, "NUTS", progress) as bar:
        with _sampling_conditions():
            potential = _Potential(copy.deepcopy(model).double(), problem)
            initial = [_flattened(fit) for fit in fits]
            compile_seconds = potential.accelerate(
                initial[0], settings, engine, bar.set_postfix_str
            )
        bar.set_postfix_str("")
        for chain in chains:
            give_way()
            runs.append(
                _chain(potential, initial[chain], settings, spawn_seed(seed, chain, 1), bar)
            )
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


@contextmanager
def _sampling_conditions() -> Iterator[None]:
    with threads(1), pyro.validation_enabled(False), poutine.block(), torch.enable_grad():
        yield


def map_settings(settings: Settings) -> Settings:
    return replace(settings, **START, chains=None, samples=None, tree_depth=None)  # type: ignore[arg-type]


def point_estimates(model: BNN) -> dict[str, Tensor]:
    return {name: value for name, value in model.named_parameters() if value.requires_grad}


def _flattened(fit: Replica) -> Tensor:
    tensors = [*fit.guide.parameters(), *point_estimates(fit.model).values()]
    return nn.utils.parameters_to_vector(tensors).detach().double()


class _Potential:
    """−log p(weights, data) of the Pyro model and its gradient, for one flat vector."""

    def __init__(self, model: BNN, problem: Problem) -> None:
        learned = point_estimates(model)
        named = dict(zip(model.sites, model.initial_weights(), strict=True)) | learned
        self.shapes = {name: tuple(tensor.shape) for name, tensor in named.items()}
        self._model, self._bindings = model, Bindings(model, learned.values())
        self._centres = {name: value.detach().clone() for name, value in learned.items()}
        self._x: Any = floats_as(problem.x, torch.float64)
        self._y: Any = floats_as(problem.y, torch.float64)
        self._run: Callable[[Tensor], Tensor] = lambda flat: self._with_gradient(
            flat, self._x, self._y
        )

    def __call__(self, point: dict[str, Tensor]) -> Tensor:
        return _Precomputed.apply(point["flat"], self._run)

    def _with_gradient(self, flat: Tensor, x: Any, y: Any) -> Tensor:
        with torch.enable_grad(), differentiable(self._model):
            leaf = flat.detach().requires_grad_()
            values = unflatten(leaf, self.shapes)
            learned = {name: values.pop(name) for name in self._centres}
            with self._bindings.bound_to(list(learned.values())):
                trace = poutine.trace(poutine.condition(self._model, values)).get_trace(x, y)
            sites = [s for s in trace.nodes.values() if s["type"] == "sample"]
            terms = [-s["fn"].log_prob(s["value"]).sum() for s in sites if not site_is_subsample(s)]
            terms += [
                ((value - self._centres[name]) / LIKELIHOOD_PRIOR_STD).square().sum() / 2
                for name, value in learned.items()
            ]
            energy = torch.stack(terms).sum()
            return torch.cat([energy.detach()[None], *torch.autograd.grad(energy, leaf)])

    def accelerate(
        self, flat: Tensor, settings: Settings, engine: Engine, announce: Callable[[str], object]
    ) -> float:
        """Trace and compile as a training step would be. Returns the seconds that it took."""
        ours = self._model.runner.is_traceable and likelihood_name(self._model.likelihood)
        if not (engine.compile is True or (engine.compile and ours)) or not isinstance(
            self._x, Tensor
        ):
            return 0.0
        assert settings.chains and settings.samples and settings.tree_depth  # noqa: PT018
        gradients = 2 * settings.chains * settings.samples * 2**settings.tree_depth
        clock, inputs = time.perf_counter(), [flat, self._x, self._y]
        pays = flat.is_cpu and (engine.compile is True or gradients >= GRADIENTS_TO_COMPILE)
        run, _ = compiler.accelerated(self._with_gradient, inputs, None, announce, compiles=pays)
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
    with _sampling_conditions(), seeded(seed, start.device):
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
