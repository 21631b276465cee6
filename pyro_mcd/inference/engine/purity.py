"""Finding what users' code does outside torch's sight, which a compiled step would leave out."""

import pickle
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_LIBRARIES = {"numpy", "pyro", "pyro_mcd", "torch", *sys.stdlib_module_names}
_READS = {"tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__"}
_BUILDS_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState
# Torch's recurrent layers note here which weights they were last given.
_CACHES = {"_flat_weights", "_flat_weight_refs"}


class Habits(NamedTuple):
    """Whether code changes Python's objects, and whether it takes a tensor's values into Python."""

    keeps_state: bool = False
    reads_values: bool = False


def habits_in(call: Callable[[], object], code: object, explicit: Iterable[Tensor]) -> Habits:
    """Make one `call`, and watch all that `code` can reach but the `explicit` tensors."""
    unwatched = {id(tensor): tensor for tensor in explicit}
    before = _snapshot(code, unwatched)
    with _ValueReads() as reads:
        call()
    after = _snapshot(code, unwatched)
    same = len(before) == len(after) and all(map(_are_same, before, after))
    return Habits(not same, reads.found)


class _ValueReads(TorchFunctionMode):
    """Recording and tracing see other reads, such as `item`, for themselves."""

    found = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        lists = [
            arg for arg in args if isinstance(arg, list | tuple) and name in _BUILDS_FROM_LISTS
        ]
        self.found |= name in _READS or any(map(torch.is_tensor, tree_leaves(lists)))
        return func(*args, **kwargs or {})


def _snapshot(code: object, unwatched: Mapping[int, object]) -> list[object]:
    values: list[object] = [random.getstate(), pickle.dumps(np.random.get_state())]
    seen, waiting = dict(unwatched), [code]
    while waiting:
        if isinstance(item := waiting.pop(), str | bytes | int | float | None):
            values.append(item)
        elif id(item) not in seen:
            seen[id(item)] = item
            values += _own_values(item)
            waiting += _parts(item)
    return values


def _own_values(item: Any) -> list[object]:
    if isinstance(item, Tensor):
        return [item, item.is_inference() or item._version]
    if isinstance(item, torch.Generator):
        return [item.get_state()]
    if isinstance(item, np.ndarray | np.generic):
        return [zlib.crc32(item.tobytes())]
    if isinstance(item, _GENERATORS):
        return [pickle.dumps(item)]
    return [object() if isinstance(item, Iterator) else type(item)]  # An iterator hides its place.


def _parts(item: Any) -> list[object]:
    match item:
        case Tensor() | ModuleType():
            return []
        case dict():
            return [value for key, value in item.items() if key not in _CACHES]
        case list() | tuple() | set() | deque():
            return [*item]
        case MethodType():
            return [item.__self__, item.__func__]
        case partial():
            return [item.func, item.args, item.keywords]
        case FunctionType():
            names = _names(item.__code__) if _is_users(item) else []
            cells = [_content(cell) for cell in item.__closure__ or ()]
            return [*map(item.__globals__.get, names), *cells, item.__defaults__, vars(item)]
        case type():
            return [*vars(item).values(), *item.__bases__] if _is_users(item) else []
    return [type(item), getattr(item, "__dict__", None)]


def _names(code: CodeType) -> list[str]:
    inner = (part for part in code.co_consts if isinstance(part, CodeType))
    return [*code.co_names, *(name for part in inner for name in _names(part))]


def _content(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def _is_users(item: type | FunctionType) -> bool:
    return str(item.__module__).partition(".")[0] not in _LIBRARIES


def _are_same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return a is b or (isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a, b))
    return a is b or a == b
