"""Feeding a step with batches and noise, by the fastest means that is allowed and pays."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyro_mcd._utils.notices import notify
from pyro_mcd.inference.engine import compiler, cuda_graph
from pyro_mcd.inference.engine.batches import Batches, StreamedBatches
from pyro_mcd.inference.engine.noise_buffer import NoiseSource
from pyro_mcd.inference.engine.shard import Shard
from pyro_mcd.inference.engine.step import ExternalStep, ReplicaStep
from pyro_mcd.inference.replica import Replica
from pyro_mcd.inference.schedule import Schedule
from pyro_mcd.models.batch import parts, rebuilt, take

# Noise and batches are drawn for several steps at once, in about this many numbers: enough to
# spread the cost of the calls, and on a CPU few enough to stay in its cache.
BLOCK_NUMBERS = {"cpu": 2**19, "cuda": 2**26}
# When `compile="auto"` pays, from the timings in docs/speed.md, rounded.
STEPS_TO_TRACE = 500
SECONDS_TO_COMPILE = 15.0
SECONDS_SAVED_PER_STEP = 1.3e-3
SECONDS_SAVED_PER_NOISE_VALUE = 1e-8


class NotBatchableError(Exception):
    """The model or guide does something that `vmap` cannot follow."""


@dataclass(frozen=True)
class Engine:
    """How steps are run. None of it changes the objective."""

    compile: bool | Literal["auto"] = "auto"
    bf16: bool = False
    # Replicas see the same noise. That suits tuning candidates, but not ensembles or error bars.
    share_noise: bool = False
    # How many trainings of this shape are expected, and so share the cost of compiling.
    reuse: int = 1
    # Those of a user's network, for one row. An MLP has one for each weight.
    multiplications: float | None = None
    shard: Shard | None = None


class Trainer:
    """Trains replicas of one shape together. Their schedules may differ in rate and warm-up."""

    def __init__(
        self, replicas: Sequence[Replica], schedules: Sequence[Schedule], engine: Engine
    ) -> None:
        first, schedule = replicas[0], schedules[0]
        self.step: ReplicaStep | ExternalStep
        if not first.guide.is_pure:
            self.step = ExternalStep(first, bf16=engine.bf16, shard=engine.shard)
        else:
            self.step = ReplicaStep(
                replicas, share_noise=engine.share_noise, bf16=engine.bf16, shard=engine.shard
            )
        if engine.shard is not None:
            # Each process may have built its network with other random weights.
            engine.shard.copy_from_first(self.step.state)
            self.step.write_back()
        flat = self.step.state[0]
        self._single = len(replicas) == 1
        self._one_stream = self._single or engine.share_noise
        streams = first.epochs is not None
        self._batches = (
            StreamedBatches(first) if streams else Batches(replicas, schedule.batch_size)
        )
        examples = slice(self._batches.size)
        x = take(first.x, examples)
        measure = self.step.measure(x, first.y[examples])
        seeds = [replica.seed for replica in (replicas[:1] if self._one_stream else replicas)]
        self._noise = NoiseSource(measure, seeds, flat)
        distinct = list(dict.fromkeys(schedules))
        self._rates = torch.stack([each.table() for each in distinct], 1).to(flat)
        self._which = torch.tensor([distinct.index(each) for each in schedules]).to(flat.device)
        numbers = len(seeds) * self._noise.width + len(replicas) * sum(
            part.numel() for part in parts(x)
        )
        self._block = 1 if streams else max(1, BLOCK_NUMBERS.get(flat.device.type, 1) // numbers)
        self._noise_values = len(replicas) * self._noise.width
        self._waiting: list[tuple[Tensor, ...]] = []
        self._terms = flat.new_empty(schedule.steps, len(replicas), 2)
        self.steps_taken = self._steps_drawn = 0

        self._run: compiler.Step = self.step
        if not isinstance(x, Tensor):
            count, step = len(x), self.step
            self._run = lambda *tensors: step(rebuilt(x, tensors[:count]), *tensors[count:])
        self.mode = "eager"
        self._draw_block()
        inputs = self._waiting[-1]
        if not self._single:
            try:
                self._run(*inputs, *(tensor.clone() for tensor in self.step.state))
            except RuntimeError as error:
                raise NotBatchableError from error
        start = time.perf_counter()
        if not streams and engine.shard is None:
            self._accelerate(schedule.steps, engine, inputs)
        elif engine.compile is True:
            notify("A step that reads a DataLoader, or spans processes, is not compiled.")
        self.compile_seconds = time.perf_counter() - start

    def advance(self, steps: int) -> None:
        """Take `steps` steps. On a GPU this only queues them."""
        run, state = self._run, self.step.state
        # Keeping each step's own small result would fragment the heap, and triple a step's time.
        for terms in self._terms[self.steps_taken : self.steps_taken + steps].unbind():
            if not self._waiting:
                self._draw_block()
            terms.copy_(run(*self._waiting.pop(), *state))
            self.steps_taken += 1

    def resume(self, terms: Tensor, state: Sequence[Tensor]) -> None:
        """Stand where a trainer stood that had this state, after the steps of these terms."""
        for own, saved in zip(self.step.state, state, strict=True):
            own.copy_(saved)
        self.step.write_back()
        self.steps_taken = len(terms)
        self._terms[: len(terms)] = terms
        while self._steps_drawn + self._block <= self.steps_taken:
            self._batches.skip(self._block)
            self._noise.skip(self._block)
            self._steps_drawn += self._block
        if self._steps_drawn < self.steps_taken:
            self._draw_block()
        del self._waiting[self._steps_drawn - self.steps_taken :]

    def terms(self, start: int = 0) -> NDArray[np.float64]:
        """The ELBO's terms of the steps taken, from `start` on, as (steps, replicas, 2)."""
        return self._terms[start : self.steps_taken].cpu().double().numpy()

    def _draw_block(self) -> None:
        rates = self._rates[self._steps_drawn : self._steps_drawn + self._block]
        rates = rates.index_select(1, self._which)
        self._steps_drawn += len(rates)
        (x, y), noise = self._batches.draw(len(rates)), self._noise.draw(len(rates))
        inputs = [part[:, 0] if self._single else part for part in (*parts(x), y, rates)]
        inputs[-1:-1] = [part[:, 0] if self._one_stream else part for part in noise]
        self._waiting = list(zip(*(part.unbind() for part in inputs), strict=True))[::-1]

    def _accelerate(self, steps: int, engine: Engine, inputs: Sequence[Tensor]) -> None:
        if not engine.compile or isinstance(self.step, ExternalStep):
            return
        # Tracing freezes Python's control flow, so users' code is traced only on request.
        signature = self.step.signature()
        if engine.compile == "auto" and (
            signature is None or engine.reuse * steps < STEPS_TO_TRACE
        ):
            return
        state = self.step.state
        on_cuda = state[0].is_cuda
        saved = SECONDS_SAVED_PER_STEP + SECONDS_SAVED_PER_NOISE_VALUE * self._noise_values
        pays = engine.compile != "auto" or engine.reuse * steps * saved > SECONDS_TO_COMPILE
        try:
            graph = compiler.trace(self._run, [*inputs, *state], signature)
            self._run, self.mode = graph.forward, "traced"
            if pays and (on_cuda or compiler.has_compiler()):
                self._run, self.mode = compiler.compile_graph(graph, [*inputs, *state]), "compiled"
        except compiler.FAILURES as error:
            notify(f"The step could not be compiled, and runs eagerly: {_first_line(error)}")
        if on_cuda and self.mode != "eager":
            try:
                self._run = cuda_graph.capture(self._run, inputs, state)
                self.mode += ", CUDA graph"
            except RuntimeError as error:
                notify(f"The step runs without a CUDA graph: {_first_line(error)}")


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
