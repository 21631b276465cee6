"""Choosing how a step runs: replayed in C++, compiled by inductor, traced, or eagerly.

The choice depends on the fit's settings and never on a cache, so a seed repeats its result.
"""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from pyro_mcd._utils.notices import collected_notices, notify
from pyro_mcd.inference.engine import compiler, cuda_graph
from pyro_mcd.inference.engine.agreement import trains_as_eagerly
from pyro_mcd.inference.engine.native.library import kernels
from pyro_mcd.inference.engine.native.program import OutOfRangeError
from pyro_mcd.inference.engine.native.rewrites import UnsupportedError
from pyro_mcd.inference.engine.purity import Habits
from pyro_mcd.inference.engine.runners import Replayed, Runner, Stepwise
from pyro_mcd.inference.engine.trainer import Engine, Trainer

Announce = Callable[[str], object]

# When `compile="auto"` pays, from the timings in docs/speed.md, rounded.
STEPS_TO_RECORD = 500
SECONDS_TO_COMPILE = 15.0
SECONDS_SAVED_PER_STEP = 1.3e-3
SECONDS_SAVED_PER_NOISE_VALUE = 1e-8


@dataclass(frozen=True)
class Work:
    """A step, and a `Runner`'s arguments for taking it once. Equal signatures share a trace."""

    step: compiler.Step
    results: Tensor
    inputs: Sequence[Tensor]
    state: Sequence[Tensor]
    habits: Habits
    signature: Hashable | None = None


@dataclass(frozen=True)
class Forms:
    """Those that are worth trying. If they are `expected`, a failure to make them is reported."""

    replayed: bool
    traced: bool
    compiled: bool
    expected: bool


def runner_for(trainer: Trainer, engine: Engine, announce: Announce = lambda wait: None) -> Runner:
    """`announce` is told when a wait is the compiler's."""
    step, asked, steps = trainer.step, engine.compile is True, engine.reuse * trainer.steps
    signature, first = step.signature(), trainer.replicas[0]
    if signature is None:
        trainer.check_batchable()
    if first.epochs is not None or engine.shard is not None:
        if asked:
            notify("A step that reads a DataLoader, or spans processes, is not compiled.")
    elif asked or (engine.compile and steps >= STEPS_TO_RECORD):
        noise = len(trainer.replicas) * step.noise.width
        saved = steps * (SECONDS_SAVED_PER_STEP + SECONDS_SAVED_PER_NOISE_VALUE * noise)
        forms = Forms(
            replayed=engine.is_small(first, trainer.batch_size),
            traced=first.is_pure and (asked or not engine.is_expensive(first, trainer.batch_size)),
            compiled=asked or (signature is not None and saved > SECONDS_TO_COMPILE),
            expected=asked or signature is not None,
        )
        results, inputs = next(trainer.trials(1))
        work = Work(trainer.function, results, inputs, step.state, step.habits, signature)
        return fastest(work, forms, partial(trains_as_eagerly, trainer), announce)
    return trainer.runner


def fastest(
    work: Work, forms: Forms, agrees: Callable[[Runner], bool], announce: Announce
) -> Runner:
    """The first form that can be made here, provided that it `agrees` with the eager step."""
    for runner in _runners(work, forms, announce):
        with suppress(OutOfRangeError):  # Another form may take these values.
            if agrees(runner):
                return runner
            notify("The compiled step does not give what your code gives, so it is not used.")
            break
    return Stepwise(work.step)


def _runners(work: Work, forms: Forms, announce: Announce) -> Iterator[Runner]:
    if any(work.habits):
        if forms.expected:
            habit = "keeps state" if work.habits.keeps_state else "reads a tensor's values"
            notify(f"The step could not be compiled, and runs eager: your code {habit} in Python.")
        return
    lacks_compiler = False
    if forms.replayed and work.results.is_cpu and work.results.dtype == torch.float32:
        with suppress(UnsupportedError):
            replayed = Replayed(work.step, work.results, work.inputs, work.state, work.signature)
            if not kernels.cache_info().currsize:
                announce("waiting for the compiler, about 2 s")
            if kernels() is not None:
                yield replayed
            lacks_compiler = kernels() is None and os.name == "posix"  # The user has been told.
    if forms.traced:
        with nullcontext() if forms.expected and not lacks_compiler else collected_notices():
            runner = _traced(work, announce, compiles=forms.compiled and not lacks_compiler)
        yield from [runner] if runner.mode != "eager" else []


def _traced(work: Work, announce: Announce, *, compiles: bool) -> Runner:
    inputs = [part[0].squeeze(0) for part in work.inputs]
    step, mode = compiler.accelerated(
        work.step, [*inputs, *work.state], work.signature, announce, compiles=compiles
    )
    if work.results.is_cuda and mode != "eager":
        try:
            return Stepwise(cuda_graph.Replay(step, inputs, work.state), f"{mode}, CUDA graph")
        except RuntimeError as error:
            notify(f"The step runs without a CUDA graph: {compiler.first_line(error)}")
    return Stepwise(step, mode)
