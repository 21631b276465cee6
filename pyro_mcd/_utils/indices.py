"""Checking indices before they reach a GPU, where a wrong one ends the process's use of CUDA."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

# Their arguments start with (input, dim, index).
_ALONG_AN_AXIS = {"gather", "scatter", "scatter_add", "scatter_reduce"}
_ALONG_AN_AXIS |= {"index_select", "index_add", "index_copy", "index_reduce"}


class IndexOutOfRangeError(IndexError, ValueError):
    """What a CPU would have raised."""


def checked_indices(like: Tensor) -> AbstractContextManager[Any]:
    """For running the user's code where `like` is. A CPU checks indices itself."""
    if not like.is_cuda or torch.compiler.is_compiling():
        return nullcontext()
    return nullcontext() if torch.cuda.is_current_stream_capturing() else _CheckedIndices()


class _CheckedIndices(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        for index, lowest, size in _lookups(name, args, kwargs):
            if not (_is_index(index) and index.numel()):
                continue
            # Whatever traces or watches the user's code must not take this reading for theirs.
            with torch._C.DisableTorchFunction(), _disable_current_modes():
                ends = [int(end) for end in torch.func.debug_unwrap(index).aminmax()]
            if outside := [end for end in ends if not lowest <= end < size]:
                raise IndexOutOfRangeError(
                    f"a token, group or other index is {outside[0]}, which is outside the 0 to "
                    f"{size - 1} that `{name}` takes here"
                )
        return func(*args, **kwargs)


def _is_index(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64)


def _lookups(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[tuple[Any, int, Any]]:
    """Each index of a call of torch, with its lowest value and the size of what it indexes."""

    def named(*names: str) -> list[Any]:
        return [args[at] if at < len(args) else kwargs.get(key) for at, key in enumerate(names)]

    if name in ("embedding", "embedding_bag"):  # Torch has them with either one first.
        tokens, table = sorted(named("input", "weight"), key=_is_index, reverse=True)
        yield tokens, 0, len(table)
    elif name == "one_hot":
        labels, classes = named("input", "num_classes")
        yield labels, 0, torch.inf if classes in (None, -1) else classes
    elif name in _ALONG_AN_AXIS:
        source, axis, index = named("input", "dim", "index")
        yield index, 0, source.shape[axis] if source.dim() else 1
    elif name == "take":
        source, index = named("input", "index")
        yield index, -source.numel(), source.numel()
    elif name in ("getitem", "setitem", "index_put"):
        source, key = named("input", "indices")
        items = key if isinstance(key, tuple) else (key,)
        axes, axis = [_axes_taken(item) for item in items], 0
        for item, taken in zip(items, axes, strict=True):
            if _is_index(item) and axis < source.dim():
                yield item, -source.shape[axis], source.shape[axis]
            axis += source.dim() - sum(axes) if item is ... else taken


def _axes_taken(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype == torch.bool:
        return item.dim()
    return 0 if item is None or item is ... or isinstance(item, bool) else 1
