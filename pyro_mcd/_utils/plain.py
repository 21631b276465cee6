"""What files hold: JSON values, and tensors by name."""

import hashlib
import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

T = TypeVar("T")
Plain = dict[str, Any]
Tensors = dict[str, Tensor]


def plain(value: Any) -> Any:
    """With lists for tuples, and Python's numbers for NumPy's."""
    return json.loads(json.dumps(value, default=_as_builtin))


def _as_builtin(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} cannot be saved: {value!r}")


def constructor_arguments(cls: type, args: Sequence[Any], kwargs: Plain) -> Plain | None:
    """Those of this call after the first, by name, or None if they are not plain values."""
    names = list(inspect.signature(cls.__init__).parameters)[2:] if args[1:] else []  # type: ignore[misc]
    try:
        return plain(dict(zip(names, args[1:], strict=False)) | kwargs)
    except TypeError:
        return None


def within(tensors: Mapping[str, Tensor], prefix: str) -> Tensors:
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def named_tensors(module: nn.Module) -> Tensors:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def prefixed(tensors: Mapping[str, Tensor], prefix: str) -> Tensors:
    """The inverse of `within`."""
    return {prefix + name: tensor for name, tensor in tensors.items()}


class Schema(Generic[T]):
    """The keys under which a file holds an object's attributes.

    Only the listed keys are written, so a new attribute changes no file. One that is renamed keeps
    its key by being listed as `key="attribute"`. Lists are read as tuples.
    """

    def __init__(self, make: Callable[..., T], *keys: str, **renamed: str) -> None:
        self._make, self._attributes = make, {key: key for key in keys} | renamed

    def write(self, value: T) -> Plain:
        return {key: getattr(value, attribute) for key, attribute in self._attributes.items()}

    def read(self, values: Plain, **others: Any) -> T:
        """`others` are the attributes that the file holds in some other way."""
        saved = {attribute: values[key] for key, attribute in self._attributes.items()}
        return self._make(**{name: as_tuple(value) for name, value in saved.items()} | others)


def as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def digest(text: str, tensors: Iterable[Tensor]) -> str:
    """The SHA-256 of a text and of the bytes of some tensors."""
    result = hashlib.sha256(text.encode())
    for tensor in tensors:
        flat = tensor.detach().cpu().contiguous().reshape(-1)
        result.update(flat.view(torch.uint8).numpy().data)
    return result.hexdigest()
