"""Taking the SVI steps of replicas, on as many threads as the step's form allows."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyro_mcd._utils.global_state import seeded, spawn_seed
from pyro_mcd._utils.notices import notify
from pyro_mcd.inference.engine.acceleration import Announce, accelerate, is_worth_trying
from pyro_mcd.inference.engine.agreement import BF16_NUDGE, NUDGE, agree
from pyro_mcd.inference.engine.batches import trial_batches
from pyro_mcd.inference.engine.feed import Feed
from pyro_mcd.inference.engine.native.library import kernels
from pyro_mcd.inference.engine.native.replayed_step import NativeNoise
from pyro_mcd.inference.engine.noise_buffer import NoiseSource
from pyro_mcd.inference.engine.purity import KEEPS_STATE
from pyro_mcd.inference.engine.step import Step, in_threads
from pyro_mcd.inference.engine.svi_step import SVIStep
from pyro_mcd.inference.replica import Replica
from pyro_mcd.inference.run import Run
from pyro_mcd.inference.schedule import Rates, Schedule
from pyro_mcd.models.batch import count_examples, take

# When inductor's wait pays, from the timings in docs/speed.md, rounded.
SECONDS_TO_COMPILE = 15.0
SECONDS_SAVED_PER_STEP = 1.3e-3
SECONDS_SAVED_PER_NOISE_VALUE = 1e-8
# From this much noise in a step, the kernels draw it even if they do not run the step.
NATIVE_NOISE_VALUES = 2**17
# Once glibc has freed a block so large, it keeps a step's temporary memory for the next step.
LARGEST_KEPT_BYTES = 2**25 - 2**16
# A check takes every row, or else one batch for this many steps of training.
STEPS_PER_TRIAL = FEWEST_TRIALS = 40


class NotBatchableError(Exception):
    """The model or guide does something that `vmap` cannot follow."""


class Trainer:
    """Trains replicas of one shape together. Their schedules may differ in rate and warm-up.

    Its `step` is the `eager` one, unless another is put there before the first step is taken.
    """

    def __init__(
        self, replicas: Sequence[Replica], schedules: Sequence[Schedule], run: Run, threads: int = 1
    ) -> None:
        self.replicas, self._schedules, self._run, self._threads = replicas, schedules, run, threads
        self.svi, first = SVIStep(replicas, run), replicas[0]
        self.state, signature = self.svi.state, self.svi.signature()
        if run.shard is not None:
            # Each process may have built its network with other random weights.
            run.shard.copy_from_first(self.state)
            self.svi.write_back()
        self.batch_size = min(schedules[0].batch_size, *(replica.size for replica in replicas))
        if first.epochs is not None:
            self.batch_size = count_examples(first.x)
        if not first.is_small(self.batch_size):
            torch.empty(LARGEST_KEPT_BYTES, dtype=torch.uint8, device="cpu")
        self.steps, self.steps_taken = schedules[0].steps, 0
        self._terms = self.state[0].new_empty(self.steps, len(replicas), 2)
        self._rates = schedules[0].table().to(self._terms)
        self._lanes: list[tuple[slice, Feed]] = []
        self._can_compile = first.epochs is None and run.shard is None
        tries = self._can_compile and is_worth_trying(run.compile, run.reuse * self.steps)
        may_trace = run.compile is True or not first.is_expensive(self.batch_size)
        self._replays = tries and first.is_small(self.batch_size)
        self._traces = tries and first.is_pure and may_trace
        # The user's Python runs as they wrote it, unless it is compiled or serves several replicas.
        watches = signature is None and (self._replays or self._traces or len(replicas) > 1)
        x, y = take(first.x, slice(self.batch_size)), first.y[: self.batch_size]
        self.step = self.eager = Step(self.svi, signature, self.svi.measure(x, y, watches=watches))
        if signature is None and len(replicas) > 1:
            self._check_batchable()

    def _check_batchable(self) -> None:
        if self.eager.habit == KEEPS_STATE:  # Only the first replica's Python would run.
            raise NotBatchableError
        try:
            self.eager.take(*next(self.trials(1)), [tensor.clone() for tensor in self.state])
        except RuntimeError as error:
            raise NotBatchableError from error

    def fastest_step(self, announce: Announce = str) -> Step:
        asked, is_ours = self._run.compile is True, self.eager.signature is not None
        if asked and not self._can_compile:
            notify("A step that reads a DataLoader, or spans processes, is not compiled.")
        if not (self._replays or self._traces):
            return self.eager
        if self._traces and self.state[0].is_cuda and not is_ours:
            # Only the eager step checks the user's indices on a GPU, so it sees every row first.
            for trial in self.trials(sum(replica.size for replica in self.replicas)):
                self.eager.take(*trial, [tensor.clone() for tensor in self.state])
        noise = len(self.replicas) * self.svi.noise.width
        saved = SECONDS_SAVED_PER_STEP + SECONDS_SAVED_PER_NOISE_VALUE * noise
        pays = is_ours and self._run.reuse * self.steps * saved > SECONDS_TO_COMPILE
        return accelerate(
            self.eager,
            self.verify,
            (*next(self.trials(1)), self.state),
            announce,
            replays=self._replays,
            traces=self._traces,
            compiles=asked or pays,
            reports=asked or is_ours,
        )

    def verify(self, form: Step) -> bool:
        """Whether `form` gives the eager terms, gradient and buffers, from the present state.

        The replicas take turns to be compared. A step whose code is all ours needs no such check.
        """
        if form.signature is not None:
            return True
        state, count, nudge = (
            self.state,
            len(self.replicas),
            BF16_NUDGE if self._run.bf16 else NUDGE,
        )
        saved, device = [tensor.clone() for tensor in state], state[0].device
        # With no history, Adam's first moment is a multiple of the gradient.
        start = [saved[0], *map(torch.zeros_like, saved[1:3]), *saved[3:]]

        def of_replica(index: int, tensors: Sequence[Tensor]) -> list[Tensor]:
            return [tensor[index % count] if count > 1 else tensor for tensor in tensors]

        def outcome(terms: Tensor, own: Sequence[Tensor]) -> list[Tensor]:
            return [tensor for tensor in (*terms, own[1], *own[3:]) if tensor.numel()]

        def eager(index: int, inputs: Sequence[Tensor], flat: Tensor) -> list[Tensor]:
            own = [tensor.clone() for tensor in (flat, *of_replica(index, start[1:]))]
            with seeded(index, device):
                terms = self.svi(*(part[0, index % part.shape[1]] for part in inputs), *own)
            return outcome(terms, own)

        most = min(self.steps, max(FEWEST_TRIALS, self.steps // STEPS_PER_TRIAL))
        try:
            for index, (results, inputs) in enumerate(self.trials(most)):
                torch._foreach_copy_(state, start)
                try:
                    with seeded(index, device):
                        form.take(results, inputs, state)
                except (RuntimeError, IndexError):  # If the code itself fails, it says so eagerly.
                    return False
                found = outcome(results[0, index % count], of_replica(index, state))
                flat = of_replica(index, start)[0]
                if not agree(found, partial(eager, index, inputs), flat, nudge):
                    return False
        finally:
            torch._foreach_copy_(state, saved)
        return True

    def advance(self, steps: int) -> None:
        """Take `steps` steps. On a GPU this only queues them."""
        self._lanes = self._lanes or [
            (own, self._feed(own)) for own in self.step.lanes(len(self.replicas), self._threads)
        ]
        taken: list[list[int]] = [[] for _ in self._lanes]
        try:
            in_threads(partial(self._advance_lane, self.steps_taken + steps), self._lanes, taken)
        finally:
            self.steps_taken += min(map(sum, taken))

    def _feed(self, own: slice) -> Feed:
        replicas, like = self.replicas[own], self.state[0]
        seeds = [each.seed for each in (self.replicas[:1] if self._run.share_noise else replicas)]
        is_much = self.svi.noise.width >= NATIVE_NOISE_VALUES and like.dtype == torch.float32
        pays = is_much and like.is_cpu and is_worth_trying(self._run.compile, self.steps)
        noise = (NativeNoise if pays and kernels() else self.step.noise)(
            self.svi.noise, seeds, like
        )
        return Feed(replicas, self._schedules[own], self.batch_size, noise, like)

    def _advance_lane(self, stop: int, lane: tuple[slice, Feed], taken: list[int]) -> None:
        (own, feed), start = lane, self.steps_taken
        state = self.state if len(self._lanes) == 1 else [tensor[own] for tensor in self.state]
        while start < stop:
            inputs = feed.inputs(start, stop)
            self.step.take(self._terms[start:, own][: len(inputs[0])], inputs, state, taken.append)
            start += len(inputs[0])

    def trials(self, most: int) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Results and inputs for at most this many single steps that are no part of training."""
        count, like = len(self.replicas), self.state[0]
        seed = spawn_seed(self.replicas[0].seed, self.steps_taken, 1)
        noise = NoiseSource(self.svi.noise, [seed] * (1 if self._run.share_noise else count), like)
        rates = self._rates[-1]  # By the last step every term has its full weight.
        for batch in trial_batches(self.replicas, self.batch_size, most, seed):
            *rows, rate = (t.expand(1, count, *t.shape).contiguous() for t in (*batch, rates))
            yield like.new_empty(1, count, 2), [*rows, *noise.draw(1), rate]

    def resume(self, terms: Tensor, state: Sequence[Tensor]) -> None:
        """Stand where a trainer stood that had this state, after the steps of these terms."""
        for own, saved in zip(self.state, state, strict=True):
            own.copy_(saved)
        self.svi.write_back()
        self.steps_taken, self._lanes = len(terms), []
        self._terms[: len(terms)] = terms

    def noise_warmup(self) -> Tensor:
        """The share that the last step had."""
        return Rates.of(self._rates[self.steps_taken - 1]).noise_warmup.clone()

    def terms(self, start: int = 0) -> NDArray[np.float64]:
        """The ELBO's terms of the steps taken, from `start` on, as (steps, replicas, 2)."""
        return self._terms[start : self.steps_taken].cpu().double().numpy()
