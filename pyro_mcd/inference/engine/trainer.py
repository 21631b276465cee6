"""Taking the steps of replicas, on as many threads as their runner allows."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd.inference.engine.batches import trial_batches
from pyro_mcd.inference.engine.feed import Feed
from pyro_mcd.inference.engine.noise_buffer import NoiseSource
from pyro_mcd.inference.engine.runners import Runner, Stepwise, lanes, run_all
from pyro_mcd.inference.engine.shard import Shard
from pyro_mcd.inference.engine.step import ExternalStep, ReplicaStep
from pyro_mcd.inference.replica import Replica
from pyro_mcd.inference.schedule import Rates, Schedule
from pyro_mcd.models.batch import count_examples, parts, rebuilt, take

# From this many multiplications in a forward pass, a step is arithmetic and no longer overhead:
# torch's threads pay, and replicas do not.
EXPENSIVE_MULTIPLICATIONS = 2e7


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

    def is_small(self, replica: Replica, batch_size: int) -> bool:
        per_row = self.multiplications or replica.model.weight_count
        return per_row * min(batch_size, replica.size) < EXPENSIVE_MULTIPLICATIONS

    def is_expensive(self, replica: Replica, batch_size: int) -> bool:
        """Whether it is a network of the user's that is not small."""
        return self.multiplications is not None and not self.is_small(replica, batch_size)


class Trainer:
    """Trains replicas of one shape together. Their schedules may differ in rate and warm-up.

    Its `runner` is eager, unless another is put there before the first step.
    """

    def __init__(
        self,
        replicas: Sequence[Replica],
        schedules: Sequence[Schedule],
        engine: Engine,
        threads: int = 1,
    ) -> None:
        self.replicas, self._schedules, self._threads = replicas, schedules, threads
        self._share_noise, first = engine.share_noise, replicas[0]
        self.step: ReplicaStep | ExternalStep
        if not first.is_pure:
            self.step = ExternalStep(first, bf16=engine.bf16, shard=engine.shard)
        else:
            self.step = ReplicaStep(
                replicas, share_noise=engine.share_noise, bf16=engine.bf16, shard=engine.shard
            )
        if engine.shard is not None:
            # Each process may have built its network with other random weights.
            engine.shard.copy_from_first(self.step.state)
            self.step.write_back()
        self.batch_size = min(schedules[0].batch_size, *(replica.size for replica in replicas))
        if first.epochs is not None:
            self.batch_size = count_examples(first.x)
        self.step.measure(take(first.x, slice(self.batch_size)), first.y[: self.batch_size])
        self.steps, self.steps_taken = schedules[0].steps, 0
        self._terms = self.step.state[0].new_empty(self.steps, len(replicas), 2)
        self._rates = schedules[0].table().to(self._terms)
        self.runner: Runner = Stepwise(self.function)

    def function(self, *tensors: Tensor) -> Tensor:
        """The step, with the parts of its batch as separate tensors."""
        count = len(parts(x := self.replicas[0].x))
        return self.step(rebuilt(x, tensors[:count]), *tensors[count:])

    def advance(self, steps: int) -> None:
        """Take `steps` steps. On a GPU this only queues them."""
        start, stop = self.steps_taken, self.steps_taken + steps
        if len(self._lanes) == 1:
            for count in self._run(*self._lanes[0], start, stop):
                self.steps_taken += count
            return
        # New threads inherit this one's treatment of denormal numbers.
        with ThreadPoolExecutor(len(self._lanes)) as pool:
            runs = [pool.submit(list, self._run(*lane, start, stop)) for lane in self._lanes]
        self.steps_taken += min(sum(run.result()) for run in runs)

    @cached_property
    def _lanes(self) -> list[tuple[slice, Feed]]:
        """For each thread, its replicas and their inputs."""
        like, found = self.step.state[0], []
        for own in lanes(self.runner, len(self.replicas), self._threads):
            replicas, schedules = self.replicas[own], self._schedules[own]
            seeds = [each.seed for each in (self.replicas[:1] if self._share_noise else replicas)]
            noise = NoiseSource(self.step.noise, seeds, like, native=self.runner.is_native)
            found.append((own, Feed(replicas, schedules, self.batch_size, noise, like)))
        return found

    def _run(self, own: slice, feed: Feed, start: int, stop: int) -> Iterator[int]:
        state = self.step.state if len(self._lanes) == 1 else [t[own] for t in self.step.state]
        while start < stop:
            inputs = feed.inputs(start, stop)
            yield from self.runner.run(self._terms[start:, own][: len(inputs[0])], inputs, state)
            start += len(inputs[0])

    def trials(self, most: int) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Results and inputs for at most this many single steps that are no part of training."""
        count, like = len(self.replicas), self.step.state[0]
        seed = spawn_seed(self.replicas[0].seed, self.steps_taken, 1)
        noise = NoiseSource(self.step.noise, [seed] * (1 if self._share_noise else count), like)
        rates = self._rates[-1]  # By the last step every term has its full weight.
        for batch in trial_batches(self.replicas, self.batch_size, most, seed):
            *rows, rate = (t.expand(1, count, *t.shape).contiguous() for t in (*batch, rates))
            yield like.new_empty(1, count, 2), [*rows, *noise.draw(1), rate]

    def check_batchable(self) -> None:
        if len(self.replicas) == 1:
            return
        if self.step.habits.keeps_state:  # Only the first replica's Python would run.
            raise NotBatchableError
        try:
            state = [tensor.clone() for tensor in self.step.state]
            run_all(Stepwise(self.function), *next(self.trials(1)), state)
        except RuntimeError as error:
            raise NotBatchableError from error

    def resume(self, terms: Tensor, state: Sequence[Tensor]) -> None:
        """Stand where a trainer stood that had this state, after the steps of these terms."""
        for own, saved in zip(self.step.state, state, strict=True):
            own.copy_(saved)
        self.step.write_back()
        self.steps_taken = len(terms)
        self._terms[: len(terms)] = terms

    def noise_warmup(self) -> Tensor:
        """The share that the last step had."""
        return Rates.of(self._rates[self.steps_taken - 1]).noise_warmup.clone()

    def terms(self, start: int = 0) -> NDArray[np.float64]:
        """The ELBO's terms of the steps taken, from `start` on, as (steps, replicas, 2)."""
        return self._terms[start : self.steps_taken].cpu().double().numpy()
