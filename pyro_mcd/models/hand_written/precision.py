"""Running a model's code in float64, and knowing when its rows need that."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

# Rounding may take this share of the usual gap between neighbours, among this many of the rows.
GAP_SHARE, SAMPLED_ROWS = 0.01, 1000
# In float32, the log probability of a larger count is wrong by more than 0.01.
LARGEST_COUNT = 10_000
# In float32, torch raises any probability to 1e-7. Over this many trials, that costs 0.1 nats.
MOST_TRIALS = 1_000_000


def loses_differences(values: Tensor) -> bool:
    """Whether float32 is too coarse for a column of these float64 rows, as it is for Unix times."""
    if values.dtype != torch.float64 or len(values) < 2:
        return False
    some = values[:: 1 + len(values) // SAMPLED_ROWS].sort(0).values
    gaps = some.diff(dim=0)
    usual = gaps.where(gaps > 0, torch.nan).nanmedian(0).values
    rounding = torch.finfo(torch.float32).eps * some.abs().nanmedian(0).values
    return bool((rounding > GAP_SHARE * usual).any())


def has_large_counts(distribution: Any, y: Tensor) -> bool:
    """In the targets `y`, or in the trials that they came from."""
    trials = torch.as_tensor(getattr(distribution.support, "upper_bound", 0)).double()
    return bool((y > LARGEST_COUNT).any()) or float(trials.mean()) * y.numel() > MOST_TRIALS


@contextmanager
def in_float64() -> Iterator[None]:
    """New tensors are made in it, and torch's functions get float32 ones converted to it."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Promoting():
            yield
    finally:
        torch.set_default_dtype(before)


def precise_log_prob(distribution: Any, value: Tensor) -> Tensor:
    """A large count's is the small difference of huge terms, so float32 would lose all of it."""
    with in_float64():  # On a copy, which keeps whatever it works out on first use.
        return copy.copy(distribution).log_prob(value)


class _Promoting(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = func.__name__
        # What reads an attribute, or writes in place, needs the tensor itself.
        if name in ("__get__", "__set__", "__setitem__", "grad") or name[-2:].count("_") == 1:
            return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(Tensor, _promoted, (args, kwargs or {}))
        return func(*args, **kwargs or {})


def _promoted(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.dtype == torch.float32 else tensor
