"""A step of any method, as a function of tensors alone."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from torch import Tensor

from pyro_mcd.inference.engine.noise_buffer import NoiseCounter, NoiseSource

# Where steps put their results, their inputs, and the state that they update. Results and inputs
# have two leading axes, of steps and of replicas, and an input that all the replicas share has one
# place on the second. The state has an axis of replicas, unless there is only one.
Arguments = tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]


@dataclass(frozen=True)
class Step:
    """`function(*inputs, *state)` updates the state in place, and gives the step's result.

    It takes all the replicas at once, or any one of them. `accelerate` gives faster forms of it.

    Attributes:
        signature: what fixes its operations, beside its inputs' shapes, if all its code is ours.
        habit: what its code does that a compiled form would leave out; see `purity`.
    """

    function: Callable[..., Tensor]
    signature: Hashable | None = None
    habit: str | None = None
    mode: str = "eager"

    def take(
        self,
        results: Tensor,
        inputs: Sequence[Tensor],
        state: Sequence[Tensor],
        count: Callable[[int], object] = int,
    ) -> Tensor:
        """Fill `results`, and tell `count` of the steps as they are done. See `Arguments`."""
        # Keeping each step's own small result would fragment the heap, and triple its time.
        for kept, *each in zip(results, *(part.squeeze(1) for part in inputs), strict=True):
            kept.copy_(self.function(*each, *state))
            count(1)
        return results

    def lanes(self, replicas: int, threads: int) -> list[slice]:
        """The replicas that each thread can take by itself."""
        return [slice(0, replicas)]

    def noise(self, measure: NoiseCounter, seeds: Sequence[int], like: Tensor) -> NoiseSource:
        return NoiseSource(measure, seeds, like)


def in_threads(work: Callable[..., object], *columns: Sequence[object]) -> None:
    """Like `map`, with a thread for each call if there are several."""
    if len(columns[0]) == 1:
        work(*(column[0] for column in columns))
        return
    # New threads inherit this one's treatment of denormal numbers.
    with ThreadPoolExecutor(len(columns[0])) as pool:
        list(pool.map(work, *columns))
