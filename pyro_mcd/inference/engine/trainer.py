"""Feeding a step with batches and noise, by the fastest means that is allowed and pays."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyro_mcd._utils.notices import collected_notices, notify
from pyro_mcd.inference.engine import compiler, cuda_graph
from pyro_mcd.inference.engine.batches import Batches, StreamedBatches
from pyro_mcd.inference.engine.native.library import kernels
from pyro_mcd.inference.engine.native.program import Program
from pyro_mcd.inference.engine.native.recorder import UnsupportedError
from pyro_mcd.inference.engine.noise_buffer import NoiseSource
from pyro_mcd.inference.engine.shard import Shard
from pyro_mcd.inference.engine.step import ExternalStep, ReplicaStep
from pyro_mcd.inference.replica import Replica
from pyro_mcd.inference.schedule import Rates, Schedule
from pyro_mcd.models.batch import parts, rebuilt, take

# Noise and batches are drawn for several steps at once, in about this many numbers: enough to
# spread the cost of the calls, and on a CPU few enough to stay in its cache.
BLOCK_NUMBERS = {"cpu": 2**19, "cuda": 2**26}
# From this many multiplications in a forward pass, a step is arithmetic and no longer overhead:
# threads pay, and replicas do not.
EXPENSIVE_MULTIPLICATIONS = 2e7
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

    def cost(self, replica: Replica, batch_size: int) -> float:
        """The multiplications of one batch's forward pass."""
        return (self.multiplications or replica.model.weight_count) * min(batch_size, replica.size)


class Trainer:
    """Trains replicas of one shape together. Their schedules may differ in rate and warm-up."""

    def __init__(
        self,
        replicas: Sequence[Replica],
        schedules: Sequence[Schedule],
        engine: Engine,
        announce: Callable[[str], object] = lambda wait: None,
    ) -> None:
        """`announce` is told when a wait is the compiler's."""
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
        streams = first.epochs is not None
        self._batches = (
            StreamedBatches(first) if streams else Batches(replicas, schedule.batch_size)
        )
        examples = slice(self._batches.size)
        x = take(first.x, examples)
        measure = self.step.measure(x, first.y[examples])
        seeds = [replica.seed for replica in (replicas[:1] if engine.share_noise else replicas)]
        self._noise = NoiseSource(measure, seeds, flat)
        distinct = list(dict.fromkeys(schedules))
        self._rates = torch.stack([each.table() for each in distinct], 1).to(flat)
        self._which = torch.tensor([distinct.index(each) for each in schedules]).to(flat.device)
        numbers = len(seeds) * self._noise.width + len(replicas) * sum(
            part.numel() for part in parts(x)
        )
        # Replicas take their steps in turn, so a few of them need not share the cache.
        budget = BLOCK_NUMBERS.get(flat.device.type, 1) * (
            min(len(replicas), 4) if flat.is_cpu and not engine.share_noise else 1
        )
        self._block = 1 if streams else max(1, budget // numbers)
        self._noise_values = len(replicas) * self._noise.width
        self._inputs: list[Tensor] = []  # Of the block's steps, as (steps, replicas or 1, ...).
        self._terms = flat.new_empty(schedule.steps, len(replicas), 2)
        self.steps_taken = self._steps_drawn = 0

        self._run: compiler.Step = self.step
        if not isinstance(x, Tensor):
            count, step = len(x), self.step
            self._run = lambda *tensors: step(rebuilt(x, tensors[:count]), *tensors[count:])
        self._program: Program | None = None
        self.mode = "eager"
        self._draw_block()
        start = time.perf_counter()
        accelerates = (
            not streams and engine.shard is None and self._may_trace(schedule.steps, engine)
        )
        small = engine.cost(first, self._batches.size) < EXPENSIVE_MULTIPLICATIONS
        if accelerates and small and flat.is_cpu and flat.dtype == torch.float32:
            self._record(announce)
        if self._program is None:
            inputs = next(self._each_step(slice(1)))
            self._check_batchable(inputs)
            if accelerates:
                self._accelerate(schedule.steps, engine, inputs, announce)
        if engine.compile is True and (streams or engine.shard is not None):
            notify("A step that reads a DataLoader, or spans processes, is not compiled.")
        self.compile_seconds = time.perf_counter() - start

    def advance(self, steps: int) -> None:
        """Take `steps` steps. On a GPU this only queues them."""
        run, state, end = self._run, self.step.state, self.steps_taken + steps
        while self.steps_taken < end:
            if self.steps_taken == self._steps_drawn:
                self._draw_block()
            terms = self._terms[self.steps_taken : min(end, self._steps_drawn)]
            first = len(self._inputs[0]) - (self._steps_drawn - self.steps_taken)
            within = slice(first, first + len(terms))
            if self._program is not None:
                block = [part[within] for part in self._inputs]
                self._program([terms, *block, *state], *terms.shape[:2])
                self.steps_taken += len(terms)
                continue
            # Keeping each step's own small result would fragment the heap, and triple its time.
            for kept, inputs in zip(terms.unbind(), self._each_step(within), strict=True):
                kept.copy_(run(*inputs, *state))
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

    def noise_warmup(self) -> Tensor:
        """The share that the last step had."""
        return Rates.of(self._rates[self.steps_taken - 1, 0]).noise_warmup.clone()

    def terms(self, start: int = 0) -> NDArray[np.float64]:
        """The ELBO's terms of the steps taken, from `start` on, as (steps, replicas, 2)."""
        return self._terms[start : self.steps_taken].cpu().double().numpy()

    def _draw_block(self) -> None:
        rates = self._rates[self._steps_drawn : self._steps_drawn + self._block]
        rates = rates.index_select(1, self._which)
        self._steps_drawn += len(rates)
        (x, y), noise = self._batches.draw(len(rates)), self._noise.draw(len(rates))
        self._inputs = [*parts(x), y, *noise, rates]

    def _each_step(self, within: slice) -> Iterator[Sequence[Tensor]]:
        """A step takes an input that all its replicas share without their axis."""
        return zip(*(part[within].squeeze(1).unbind() for part in self._inputs), strict=True)

    def _may_trace(self, steps: int, engine: Engine) -> bool:
        if not engine.compile or isinstance(self.step, ExternalStep):
            return False
        # Tracing freezes Python's control flow, so users' code is traced only on request.
        is_ours = self.step.signature() is not None or self.step.model.is_hand_written
        return engine.compile is True or (is_ours and engine.reuse * steps >= STEPS_TO_TRACE)

    def _record(self, announce: Callable[[str], object]) -> None:
        """One replica's step serves any number of them. What it cannot is left to inductor."""
        if not kernels.cache_info().currsize:
            announce("waiting for the compiler, about 2 s")
        state = [tensor if self._single else tensor[0] for tensor in self.step.state]
        examples = [self._terms[0, 0], *(part[0, 0] for part in self._inputs), *state]
        with suppress(UnsupportedError):
            program = Program(lambda terms, *rest: terms.copy_(self._run(*rest)), examples)
            if kernels() is None:
                return

            def replayed(*tensors: Tensor) -> Tensor:
                program([terms := torch.empty(2), *tensors], 1, 1)
                return terms

            if self._follows(replayed, examples[1 : -len(state)], state):
                self._program, self.mode = program, "compiled"

    def _follows(
        self, fast: compiler.Step, inputs: Sequence[Tensor], state: Sequence[Tensor]
    ) -> bool:
        """Whether a hand-written model's step is still itself, on other rows and noise.

        It is not if the model reads a tensor's values in a way that tracing cannot see.
        """
        if not self.step.model.is_hand_written:
            return True
        *rows, uniform, normal, rates = inputs
        axis = state[0].dim() - 1
        picks = torch.arange(rows[0].shape[axis], device=rates.device).flip(0) // 2
        other = [*(part.index_select(axis, picks) for part in rows), 1 - uniform, -normal, rates]
        results = []
        for run in (self._run, fast):
            copies = [tensor.clone() for tensor in state]
            results.append([run(*other, *copies), copies[1]])
        return all(
            ((a - b).abs() <= 1e-3 * a.abs() + 1e-4 * a.abs().max()).all()
            for a, b in zip(*results, strict=True)
        )

    def _check_batchable(self, inputs: Sequence[Tensor]) -> None:
        try:
            if not self._single:
                self._run(*inputs, *(tensor.clone() for tensor in self.step.state))
        except RuntimeError as error:
            raise NotBatchableError from error

    def _accelerate(
        self,
        steps: int,
        engine: Engine,
        inputs: Sequence[Tensor],
        announce: Callable[[str], object],
    ) -> None:
        assert isinstance(self.step, ReplicaStep)
        state = self.step.state
        saved = SECONDS_SAVED_PER_STEP + SECONDS_SAVED_PER_NOISE_VALUE * self._noise_values
        pays = engine.compile != "auto" or engine.reuse * steps * saved > SECONDS_TO_COMPILE
        unasked = engine.compile == "auto" and self.step.model.is_hand_written
        with collected_notices() if unasked else nullcontext():
            run, mode = compiler.accelerated(
                self._run,
                [*inputs, *state],
                self.step.signature(),
                announce,
                compiles=pays and not unasked,
            )
        if self._follows(run, inputs, state):
            self._run, self.mode = run, mode
        if state[0].is_cuda and self.mode != "eager":
            try:
                self._run = cuda_graph.Replay(self._run, inputs, state)
                self.mode += ", CUDA graph"
            except RuntimeError as error:
                notify(f"The step runs without a CUDA graph: {compiler.first_line(error)}")
