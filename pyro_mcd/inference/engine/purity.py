"""Finding what users' code does outside torch's sight, which a compiled step would leave out.

Their objects are read through the built-in types alone, since any method or property of their own
might import or change something. Even `isinstance` asks an object for its `__class__`.
"""

import gc
import pickle
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from types import (
    CellType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_mcd.models.running import ValueReads

KEEPS_STATE, READS_VALUES = "keeps state", "reads a tensor's values"

_LIBRARIES = {"numpy", "pyro", "pyro_mcd", "torch", *sys.stdlib_module_names}
_HOLDERS = list, tuple, set, deque, MethodType, partial, CellType
# Torch's recurrent layers note here which weights they were last given.
_CACHES = {"_flat_weights", "_flat_weight_refs"}


def habit_in(call: Callable[[], object], code: object, explicit: Sequence[Tensor]) -> str | None:
    """Make one `call`, and watch all that `code` can reach but the `explicit` tensors."""
    before = _snapshot(code, explicit)
    with ValueReads() as reads:
        call()
    after = _snapshot(code, explicit)
    if len(before) != len(after) or not all(map(_are_same, before, after)):
        return KEEPS_STATE
    return READS_VALUES if reads.found else None


def _snapshot(code: object, unwatched: Sequence[object]) -> list[object]:
    values: list[object] = [random.getstate(), pickle.dumps(np.random.get_state())]
    seen, waiting = {id(item): item for item in unwatched}, [code]
    with torch._C.DisableTorchFunction():
        while waiting:
            if issubclass(type(item := waiting.pop()), str | bytes | int | float | None):
                values.append(item)
            elif id(item) not in seen:
                seen[id(item)] = item
                values += _own_values(item, type(item))
                waiting += _parts(item, type(item))
    return values


def _own_values(item: Any, kind: type) -> list[object]:
    if issubclass(kind, Tensor):
        return [item, Tensor.is_inference(item) or torch._C.TensorBase._version.__get__(item)]  # type: ignore[attr-defined]
    if issubclass(kind, torch.Generator):
        return [torch.Generator.get_state(item).numpy().tobytes()]
    if issubclass(kind, np.ndarray | np.generic):
        return [zlib.crc32(np.asarray(item).tobytes())]
    if issubclass(kind, random.Random | np.random.Generator | np.random.RandomState):
        return [object() if _is_users(kind) else pickle.dumps(item)]
    is_iterator = _inherited(kind, "__next__") is not None  # It hides its place.
    return [object() if is_iterator else kind]


def _parts(item: Any, kind: type) -> list[object]:
    if issubclass(kind, Tensor | ModuleType):
        return []
    if issubclass(kind, dict):
        return [v for key, v in dict.items(item) if not (type(key) is str and key in _CACHES)]
    if issubclass(kind, _HOLDERS):
        return gc.get_referents(item)
    if kind is FunctionType:
        names = _names(item.__code__) if _is_users(item) else []
        found = (dict.get(item.__globals__, name) for name in names)
        return [*found, item.__closure__, item.__defaults__, vars(item)]
    if issubclass(kind, type):
        own = _of_class(item, "__dict__").values()
        return [*own, *_of_class(item, "__bases__")] if _is_users(item) else []
    slot = _inherited(kind, "__dict__")
    has_attributes = issubclass(type(slot), GetSetDescriptorType | MemberDescriptorType)
    return [kind, slot.__get__(item) if has_attributes else None]


def _of_class(cls: type, name: str) -> Any:
    """One of the attributes that every class has, past any metaclass."""
    return vars(type)[name].__get__(cls)


def _inherited(cls: type, name: str) -> Any:
    tables = (_of_class(base, "__dict__") for base in _of_class(cls, "__mro__"))
    return next((table[name] for table in tables if name in table), None)


def _names(code: CodeType) -> list[str]:
    inner = (part for part in code.co_consts if isinstance(part, CodeType))
    return [*code.co_names, *(name for part in inner for name in _names(part))]


def _is_users(item: Any) -> bool:
    module = item.__module__ if type(item) is FunctionType else _of_class(item, "__module__")
    return type(module) is not str or module.partition(".")[0] not in _LIBRARIES


def _are_same(a: Any, b: Any) -> bool:
    """Only the libraries' own plain values are asked whether they are equal."""
    kind = type(a)
    is_plain = kind is type(b) and not (_is_users(kind) or issubclass(kind, Tensor))
    return a is b or (is_plain and a == b)
