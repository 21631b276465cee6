"""Making a step faster, and holding the faster form to the eager one.

The form depends on the fit's settings and never on a cache, so a seed repeats its result.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace

import torch

from pyro_mcd._utils.notices import collected_notices, notify
from pyro_mcd.inference.engine import compiler, cuda_graph
from pyro_mcd.inference.engine.native.library import kernels
from pyro_mcd.inference.engine.native.program import OutOfRangeError
from pyro_mcd.inference.engine.native.replayed_step import ReplayedStep
from pyro_mcd.inference.engine.native.rewrites import UnsupportedError
from pyro_mcd.inference.engine.step import Arguments, Step

Announce = Callable[[str], object]
Verify = Callable[[Step], bool]

# From this many steps, `compile="auto"` pays; see the timings in docs/speed.md.
STEPS_TO_RECORD = 500


def is_worth_trying(compile: bool | str, steps: int) -> bool:
    return compile is True or (bool(compile) and steps >= STEPS_TO_RECORD)


def accelerate(
    step: Step,
    verify: Verify,
    example: Arguments,
    announce: Announce = str,
    *,
    replays: bool = True,
    traces: bool = True,
    compiles: bool = False,
    reports: bool = False,
) -> Step:
    """The fastest form of `step` that can be made here and passes `verify`, or else `step`.

    Args:
        example: the arguments for taking it once.
        announce: is told when a wait is the compiler's.
        replays, traces, compiles: whether to try the C++ kernels, a traced graph, and inductor.
        reports: whether to say why no form could be made.
    """

    def forms() -> Iterator[Step]:
        lacks_compiler = False
        if replays and example[0].is_cpu and example[0].dtype == torch.float32:
            with suppress(UnsupportedError):
                replayed = ReplayedStep.of(step, example)
                if not kernels.cache_info().currsize:
                    announce("waiting for the compiler, about 2 s")
                if kernels() is not None:
                    yield replayed
                lacks_compiler = kernels() is None and os.name == "posix"  # The user has been told.
        if traces:
            with nullcontext() if reports and not lacks_compiler else collected_notices():
                traced = _traced(step, example, announce, compiles and not lacks_compiler)
            yield from [traced] if traced is not step else []

    if step.habit and reports:
        notify(f"The step could not be compiled, and runs eager: your code {step.habit} in Python.")
    for form in () if step.habit else forms():
        with suppress(OutOfRangeError):  # Another form may take these values.
            if verify(form):
                return form
            notify("The compiled step does not give what your code gives, so it is not used.")
            break
    return step


def run_verified(
    work: Callable[[Step], None], fast: Step, eager: Step, verify: Verify, job: str
) -> None:
    """Do `work` by `fast`, and again by `eager` unless `fast` still passes `verify` at the end."""
    if fast is not eager:
        try:
            work(fast)
            if verify(fast):
                return
            fault = "by the end it no longer gave what your code gives"
        except OutOfRangeError as error:
            fault = str(error)
        notify(f"The compiled step cannot be trusted, so {job} starts again without it: {fault}.")
    work(eager)


def _traced(step: Step, example: Arguments, announce: Announce, compiles: bool) -> Step:
    """As fast a graph as can be made. A failure is only noted."""
    results, inputs, state = example
    inputs = [part[0].squeeze(0) for part in inputs]
    try:
        graph = compiler.trace(step.function, [*inputs, *state], step.signature)
        step = replace(step, function=graph.forward, mode="traced")
        if compiles and (results.is_cuda or compiler.has_compiler()):
            announce("waiting for the compiler, 10 s or more for a new shape")
            fused = compiler.compile_graph(graph, [*inputs, *state])
            step = replace(step, function=fused, mode="compiled")
    except compiler.FAILURES as error:
        notify(f"The step could not be compiled, and runs {step.mode}: {_first_line(error)}")
    if results.is_cuda and step.mode != "eager":
        try:
            launch = cuda_graph.Launch(step.function, inputs, state)
            return replace(step, function=launch, mode=f"{step.mode}, CUDA graph")
        except RuntimeError as error:
            notify(f"The step runs without a CUDA graph: {_first_line(error)}")
    return step


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
