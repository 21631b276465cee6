"""The forms in which a step can run. All give the same results, up to rounding."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import ClassVar, Protocol

from torch import Tensor

from pyro_mcd.inference.engine.compiler import Step
from pyro_mcd.inference.engine.native.program import Program
from pyro_mcd.inference.engine.reuse import reused


class Runner(Protocol):
    mode: str
    # Whether it is the C++ kernels, which several threads may run, each for some of the replicas.
    is_native: ClassVar[bool]

    def run(
        self, results: Tensor, inputs: Sequence[Tensor], state: Sequence[Tensor]
    ) -> Iterator[int]:
        """Fill `results` and update `state`, yielding how many steps were taken each time.

        Results and inputs have two leading axes, of steps and of replicas. An input that all the
        replicas share has one place on the second.
        """


@dataclass
class Stepwise:
    """Calls a function of all the replicas for each step."""

    step: Step
    mode: str = "eager"
    is_native: ClassVar[bool] = False

    def run(
        self, results: Tensor, inputs: Sequence[Tensor], state: Sequence[Tensor]
    ) -> Iterator[int]:
        # Keeping each step's own small result would fragment the heap, and triple its time.
        for kept, *each in zip(results, *(part.squeeze(1) for part in inputs), strict=True):
            kept.copy_(self.step(*each, *state))
            yield 1


class Replayed:
    """Records one replica's step, which then serves any number of them in C++."""

    mode = "compiled"
    is_native: ClassVar[bool] = True

    def __init__(
        self,
        step: Step,
        results: Tensor,
        inputs: Sequence[Tensor],
        state: Sequence[Tensor],
        signature: Hashable | None,
    ) -> None:
        own = state if results.shape[1] == 1 else [tensor[0] for tensor in state]
        examples = [*(part[0, 0] for part in (results, *inputs)), *own]
        record = partial(Program, lambda result, *rest: result.copy_(step(*rest)), examples)
        self._program = reused("recorded", signature, examples, record)

    def run(
        self, results: Tensor, inputs: Sequence[Tensor], state: Sequence[Tensor]
    ) -> Iterator[int]:
        self._program([results, *inputs, *state], *results.shape[:2])
        yield len(results)


def lanes(runner: Runner, replicas: int, threads: int) -> list[slice]:
    """The replicas that each thread takes."""
    count = min(threads, replicas) if runner.is_native else 1
    return [slice(*ends) for ends in pairwise(replicas * n // count for n in range(count + 1))]


def run_all(
    runner: Runner, results: Tensor, inputs: Sequence[Tensor], state: Sequence[Tensor]
) -> Tensor:
    for _ in runner.run(results, inputs, state):
        pass
    return results
