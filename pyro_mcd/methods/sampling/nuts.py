"""Pyro's NUTS on a potential's flat vector."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from pyro.infer import MCMC, NUTS
from torch import Tensor

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.plain import Tensors
from pyro_mcd._utils.progress import progress_bar
from pyro_mcd._utils.turns import yield_to_threads
from pyro_mcd.inference.engine.acceleration import Announce, accelerate, run_verified
from pyro_mcd.inference.engine.step import Step
from pyro_mcd.inference.loop import step_conditions
from pyro_mcd.inference.run import Run
from pyro_mcd.methods.sampling.potentials import Potential
from pyro_mcd.methods.sampling.starts import Build, Sampled, short_fits
from pyro_mcd.models.batch import parts, rebuilt
from pyro_mcd.models.layers import differentiable

GRADIENTS_TO_COMPILE = 50_000
# At how many of the draws a compiled energy is held to the eager one.
TRIALS = 40


def sample(
    potential: Potential, build: Build, run: Run, chains: int, samples: int, tree_depth: int
) -> Sampled:
    """Each chain starts from its own short fit, and warms up for as long as it samples."""
    starts, energy = short_fits(potential, build, chains, run), _Energy(potential)
    found: Tensors = {}
    conditions = partial(step_conditions, 1, potential.problem.seed, starts.device)

    def work(step: Step) -> None:
        energy.step, runs = step, []
        bar.reset()
        bar.set_postfix_str("")
        for chain, start in enumerate(starts):
            yield_to_threads()
            seed = spawn_seed(potential.problem.seed, chain, 1)
            runs.append(run_chain(energy, start, samples, tree_depth, seed, bar))
        found.update({name: torch.stack([each[name] for each in runs]) for name in runs[0]})

    def verify(step: Step) -> bool:
        with conditions():
            return energy.holds_at(found["draws"].flatten(0, 1), step)

    with progress_bar(2 * samples * chains, "NUTS", run.progress) as bar:
        compile_seconds = -time.perf_counter()
        with conditions():
            fast = energy.fastest_step(starts, bar.total * 2**tree_depth, run, bar.set_postfix_str)
        compile_seconds += time.perf_counter()
        run_verified(work, fast, energy.eager, verify, "sampling")
    return Sampled(potential, found.pop("draws"), found, compile_seconds=compile_seconds)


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


def run_chain(
    energy: "_Energy", start: Tensor, samples: int, depth: int, seed: int, bar: Any
) -> Tensors:
    """Its "draws", and their statistics under ArviZ's names."""
    stats: dict[str, list[float]] = defaultdict(list)

    def note_draw(kernel: Any, point: Tensors, stage: str, index: int) -> None:
        bar.update()
        if stage.startswith("Sample"):
            stats["n_steps"].append(energy.calls)
            stats["step_size"].append(float(kernel.step_size))
            stats["lp"].append(-float(energy(point["flat"].detach())[0]))
        energy.calls = 0

    kernel = NUTS(
        potential_fn=lambda point: _Precomputed.apply(point["flat"], energy),
        step_size=0.01,
        max_tree_depth=depth,
    )
    chain = MCMC(
        kernel,
        samples,
        initial_params={"flat": start},
        hook_fn=note_draw,
        disable_progbar=True,
    )
    with step_conditions(1, seed, start.device):
        chain.run()
    draws = chain.get_samples()["flat"]
    diverging = torch.zeros(len(draws), dtype=torch.bool)
    diverging[chain._diagnostics[0]["divergences"]] = True
    return {"draws": draws, "diverging": diverging} | {k: torch.tensor(v) for k, v in stats.items()}


class _Energy:
    """A point's potential energy, followed by its gradient. It runs as a training step would."""

    def __init__(self, potential: Potential) -> None:
        self._potential, self.calls = potential, 0
        self._rows = [part.contiguous() for part in (*parts(potential.x), potential.y)]
        self.step = self.eager = Step(self._with_gradient)

    def __call__(self, flat: Tensor, step: Step | None = None) -> Tensor:
        self.calls += 1
        results, inputs = flat.new_empty(1, 1, len(flat) + 1), [flat.contiguous()[None, None]]
        return (step or self.step).take(results, inputs, self._rows)[0, 0]

    def _with_gradient(self, flat: Tensor, *rows: Tensor) -> Tensor:
        potential = self._potential
        with torch.enable_grad(), differentiable(potential.model):
            leaf = flat.detach().requires_grad_()
            energy = potential.energy(leaf, rebuilt(potential.x, rows[:-1]), rows[-1])
            return torch.cat([energy.detach()[None], *torch.autograd.grad(energy, leaf)])

    def fastest_step(self, starts: Tensor, gradients: int, run: Run, announce: Announce) -> Step:
        asked, potential, flat = run.compile is True, self._potential, starts[0]
        # A hand-written model's rows never change here, and tracing fails on a branch by a latent.
        if not (asked or (run.compile and (potential.is_ours or potential.model.is_hand_written))):
            return self.eager
        pays = asked or (potential.is_ours and gradients >= GRADIENTS_TO_COMPILE)
        example = self(flat)[None, None], [flat[None, None]], self._rows
        self.eager = replace(self.eager, habit=potential.habit(lambda: self(flat)))
        points = torch.cat([starts, starts + torch.arange(len(flat)).cos().to(flat)])
        verify, compiles = partial(self.holds_at, points), pays and flat.is_cpu
        return accelerate(self.eager, verify, example, announce, compiles=compiles, reports=pays)

    def holds_at(self, points: Tensor, form: Step) -> bool:
        def split(step: Step, flat: Tensor) -> Sequence[Tensor]:
            return self(flat, step).split([1, len(flat)])

        eager, some = partial(split, self.eager), points[:: 1 + len(points) // TRIALS]
        return all(self._potential.agrees(split(form, point), eager, point) for point in some)
