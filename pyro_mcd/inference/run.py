"""How a fit is run. None of it changes the objective."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, Self

from pyro_mcd._utils.plain import Tensors
from pyro_mcd.inference.shard import Shard


@dataclass
class Checks:
    """By seed, each member's validation scores and latest check; and where a callback stopped."""

    validation: dict[int, dict[int, float]] = field(default_factory=dict)
    latest: dict[int, int] = field(default_factory=dict)
    stopped_at: int | None = None


class Checkpointing(Protocol):
    """What `io.checkpoint_file.Checkpoint` does for the parts that cannot import it."""

    checks: Checks

    def restore(self, seed: int, trainer: Any) -> None: ...
    def record(self, seed: int, trainer: Any) -> None: ...
    def restore_choice(self, given: Any) -> Any: ...
    def record_choice(self, choice: Any) -> None: ...
    def restore_chains(self) -> Tensors: ...
    def record_chains(self, tensors: Tensors) -> None: ...
    def write(self) -> None: ...


@dataclass(frozen=True)
class Run:
    compile: bool | Literal["auto"] = "auto"
    bf16: bool = False
    progress: bool | None = False
    shard: Shard | None = None
    checkpoint: Checkpointing | None = None
    callback: Callable[[int, dict[str, float]], Any] | None = None
    equal_budget: bool = False
    per_example: bool | Literal["auto"] = "auto"
    # Replicas see the same noise. That suits tuning candidates, but not ensembles or error bars.
    share_noise: bool = False
    # How many trainings of this shape are expected, and so share the cost of compiling.
    reuse: int = 1

    def aside(self, **changes: Any) -> Self:
        """For training beside the final fit's, which each process does alone and unrecorded."""
        return replace(self, shard=None, checkpoint=None, **changes)
