"""Pyro's NUTS on a potential's flat vector."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS
from torch import Tensor

from pyro_mcd._utils.global_state import seeded, spawn_seed, threads
from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.plain import Tensors
from pyro_mcd._utils.progress import progress_bar
from pyro_mcd._utils.turns import yield_to_threads
from pyro_mcd.data.problem import Problem
from pyro_mcd.inference.engine.choice import Announce, Forms, Work, fastest
from pyro_mcd.inference.engine.native.program import OutOfRangeError
from pyro_mcd.inference.engine.runners import Runner, Stepwise, run_all
from pyro_mcd.inference.engine.trainer import Engine
from pyro_mcd.methods.base import Run
from pyro_mcd.methods.sampling.potentials import Potential
from pyro_mcd.methods.sampling.starts import Sampled, short_fits, untrained_potential
from pyro_mcd.models.batch import parts, rebuilt
from pyro_mcd.settings.settings import Settings

GRADIENTS_TO_COMPILE = 50_000
# At how many of the draws a compiled energy is held to the eager one.
TRIALS = 40


def sample(settings: Settings, problem: Problem, run: Run) -> Sampled:
    """Each chain starts from its own short fit, and warms up for as long as it samples."""
    assert settings.chains and settings.samples  # noqa: PT018
    potential = untrained_potential(settings, problem, precise=True)
    starts = potential.starts(short_fits(settings, problem, run.engine, run.progress))
    with progress_bar(2 * settings.samples * settings.chains, "NUTS", run.progress) as bar:

        def run_chains() -> Tensors:
            runs = []
            for chain, start in enumerate(starts):
                yield_to_threads()
                seed = spawn_seed(problem.seed, chain, 1)
                runs.append(run_chain(energy, start, settings, seed, bar))
            return {name: torch.stack([each[name] for each in runs]) for name in runs[0]}

        compile_seconds = -time.perf_counter()
        energy = _Energy(potential)
        energy.accelerate(starts, settings, run.engine, bar.set_postfix_str)
        compile_seconds += time.perf_counter()
        bar.set_postfix_str("")
        found = None
        with suppress(OutOfRangeError):
            found = run_chains()
        if found is None or not energy.holds_at(found["draws"].flatten(0, 1), energy.runner):
            notify("The compiled step cannot be trusted, so sampling starts again without it.")
            bar.reset()
            energy = _Energy(potential)
            found = run_chains()
    return Sampled(potential, "nuts", found.pop("draws"), found, compile_seconds=compile_seconds)


@contextmanager
def _sampling_conditions() -> Iterator[None]:
    with threads(1), pyro.validation_enabled(False), poutine.block(), torch.enable_grad():
        yield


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


def run_chain(energy: "_Energy", start: Tensor, settings: Settings, seed: int, bar: Any) -> Tensors:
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
        max_tree_depth=settings.tree_depth,
    )
    chain = MCMC(
        kernel,
        settings.samples,
        initial_params={"flat": start},
        hook_fn=note_draw,
        disable_progbar=True,
    )
    with _sampling_conditions(), seeded(seed, start.device):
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
        self.runner: Runner = Stepwise(self._eager)

    def __call__(self, flat: Tensor, runner: Runner | None = None) -> Tensor:
        self.calls += 1
        results, inputs = flat.new_empty(1, 1, len(flat) + 1), [flat.contiguous()[None, None]]
        return run_all(runner or self.runner, results, inputs, self._rows)[0, 0]

    def _eager(self, flat: Tensor, *rows: Tensor) -> Tensor:
        return self._potential.with_gradient(flat, rebuilt(self._potential.x, rows[:-1]), rows[-1])

    @_sampling_conditions()
    def accelerate(
        self, starts: Tensor, settings: Settings, engine: Engine, announce: Announce
    ) -> None:
        assert settings.chains and settings.samples and settings.tree_depth  # noqa: PT018
        asked, potential, flat = engine.compile is True, self._potential, starts[0]
        # A hand-written model's rows never change here, and tracing fails on a branch by a latent.
        traces = potential.is_ours or potential.model.is_hand_written
        if not (asked or (engine.compile and traces)):
            return
        gradients = 2 * settings.chains * settings.samples * 2**settings.tree_depth
        pays = asked or (potential.is_ours and gradients >= GRADIENTS_TO_COMPILE)
        results = self(flat)[None, None]
        habits = potential.habits(lambda: self(flat))
        work = Work(self._eager, results, [flat[None, None]], self._rows, habits)
        forms = Forms(True, True, compiled=pays and flat.is_cpu, expected=asked or pays)
        points = torch.cat([starts, starts + torch.arange(len(flat)).cos().to(flat)])
        self.runner = fastest(work, forms, partial(self.holds_at, points), announce)

    @_sampling_conditions()
    def holds_at(self, points: Tensor, runner: Runner) -> bool:
        def split(runner: Runner, flat: Tensor) -> Sequence[Tensor]:
            return self(flat, runner).split([1, len(flat)])

        eager, some = partial(split, Stepwise(self._eager)), points[:: 1 + len(points) // TRIALS]
        return runner.mode == "eager" or all(
            self._potential.agrees(split(runner, p), eager, p) for p in some
        )
