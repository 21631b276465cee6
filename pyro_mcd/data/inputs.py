"""The form of inputs that are arrays of numbers, learned at fitting and enforced afterwards."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pyro_mcd.data.arrays import Array, as_array, as_numbers, column_names, in_fitted_order
from pyro_mcd.models.batch import Batch, floats_as, parts, take, to_device
from pyro_mcd.models.layers import copied
from pyro_mcd.models.running import DropoutOff, run_network

# What a network raises on inputs that it does not take.
_REFUSALS = RuntimeError, ValueError, TypeError, AssertionError


class Part(NamedTuple):
    """The shape of one row of an array, and the integer type that it is kept in, if any."""

    shape: tuple[int, ...]
    integers: str | None = None


@dataclass(frozen=True)
class ArrayInputs:
    """One array, or several in a tuple or, with `keys`, in a dict.

    `names` are the columns' names, if the user gave any.
    """

    parts: tuple[Part, ...]
    names: tuple[str, ...] | None = None
    keys: tuple[str, ...] | None = None
    several: bool = False
    # Whether the user gave one axis, of which `encode` makes a column.
    flat: bool = field(default=False, compare=False)

    @classmethod
    def of(cls, x: Any, net: nn.Module | None = None) -> Self:
        """Integers become floats unless `net` runs on them as they are, as an embedding does."""
        if not is_several(x):
            array = as_array("x", x)
            forms = cls.candidates(x)
            return forms[-1] if net is None else _first_that_runs(forms, array[:2], net)
        if net is None:
            raise ValueError(
                f"x is a {type(x).__name__} of arrays, which only a network of your own can take: "
                "pass net=, or make x one array or DataFrame"
            )
        keys = tuple(x) if isinstance(x, Mapping) else None
        first_rows = [as_array(label, part)[:2] for label, part in _labelled(x, keys).items()]
        sample = tuple(first_rows) if keys is None else dict(zip(keys, first_rows, strict=True))
        return _first_that_runs(cls.candidates(x), sample, net)

    @classmethod
    def candidates(cls, x: Any) -> list[Self]:
        """The forms in which the user's code might want `x`: integers first, and floats last."""
        if not is_several(x):
            array, names = as_array("x", x), column_names(x)
            floats = cls((Part(array.shape[1:] or (1,)),), names, flat=array.ndim == 1)
            return [*(cls((part,), names) for part in _candidate_types(array)[:-1]), floats]
        keys = tuple(x) if isinstance(x, Mapping) else None
        arrays = [as_array(label, part) for label, part in _labelled(x, keys).items()]
        choices = itertools.product(*map(_candidate_types, arrays))
        return [cls(choice, None, keys, True) for choice in choices]

    @property
    def is_table(self) -> bool:
        return self.are_real and len(self.parts[0].shape) == 1

    @property
    def are_real(self) -> bool:
        """Whether they are one array of real numbers, which can be standardised."""
        return not self.several and self.parts[0].integers is None

    def encode(self, x: Any) -> Batch:
        """A copy of `x` as tensors in the user's units."""
        if not self.several:
            return self._encode_one(x)
        labelled = _labelled(x, self.keys)
        if len(labelled) != len(self.parts):
            raise ValueError(f"x has {len(labelled)} parts, but the model takes {len(self.parts)}")
        tensors = [
            _encode(label, as_array(label, values), part, None)
            for (label, values), part in zip(labelled.items(), self.parts, strict=True)
        ]
        if len(set(lengths := [len(tensor) for tensor in tensors])) > 1:
            raise ValueError(f"the parts of x differ in their number of rows: {lengths}")
        return tuple(tensors) if self.keys is None else dict(zip(self.keys, tensors, strict=True))

    def _encode_one(self, x: Any) -> Tensor:
        (part,) = self.parts
        if isinstance(x, pd.Series) and x.name is not None and part.shape == (1,):
            x = x.to_frame()
        x = in_fitted_order("x", x, self.names)
        numeric = isinstance(x, pd.DataFrame) and all(dtype.kind in "biuf" for dtype in x.dtypes)
        array = as_array("x", x.to_numpy(dtype=np.float64, na_value=np.nan) if numeric else x)
        shape = array.shape[1:] or (1,)
        if self.is_table and shape != part.shape:
            hint = "; pass a single row as a table of one row" if array.shape == part.shape else ""
            raise ValueError(
                f"x has {_describe(shape)}, but the model was fitted on {_describe(part.shape)}"
                + hint
            )
        return _encode("x", array.reshape(-1, *shape) if self.is_table else array, part, self.names)

    def read(self, x: Any) -> pd.DataFrame:
        """The columns of inputs that are a table."""
        values = self._encode_one(x).double().numpy()
        names = self.names or [f"x{place}" for place in range(values.shape[1])]
        return pd.DataFrame(values, columns=list(names))

    def example(self) -> Batch:
        """Two rows of this form that hold no one's data."""
        arrays = [
            np.ones((2, *shape)) if integers else np.random.default_rng(0).random((2, *shape))
            for shape, integers in self.parts
        ]
        if self.keys is not None:
            return self.encode(dict(zip(self.keys, arrays, strict=True)))
        return self.encode(tuple(arrays) if self.several else arrays[0])


def is_several(x: Any) -> bool:
    if isinstance(x, Mapping):
        return True
    return isinstance(x, tuple) and bool(x) and all(hasattr(part, "shape") for part in x)


def _labelled(x: Any, keys: tuple[str, ...] | None) -> dict[str, Any]:
    if keys is None:
        if not isinstance(x, tuple | list):
            raise ValueError(f"the model takes a tuple of arrays, but x is a {type(x).__name__}")
        return {f"x[{place}]": part for place, part in enumerate(x)}
    if missing := [key for key in keys if not isinstance(x, Mapping) or key not in x]:
        raise ValueError(f"x must be a dict with the keys {list(keys)}, but lacks {missing}")
    return {f"x[{key!r}]": x[key] for key in keys}


def _candidate_types(array: Array) -> list[Part]:
    """The types in which a network might want this array, with floats last."""
    own = {"b": ["bool"], "i": ["int64"], "u": ["int64"]}.get(array.dtype.kind, [])
    return [Part(array.shape[1:], kind) for kind in (*own, None)]


def output_shape(net: nn.Module, x: Batch) -> tuple[int, ...]:
    """For two rows; (0, 0) if the network refuses them, which fitting goes on to explain."""
    try:
        return tuple(_try_out(copied(net), take(x, slice(2))).shape)
    except _REFUSALS:
        return 0, 0


def _try_out(spare: nn.Module, x: Batch) -> Tensor:
    like = next((p for p in spare.parameters() if p.is_floating_point()), torch.empty(0))
    with torch.no_grad(), torch.random.fork_rng(devices=[]), DropoutOff():
        return run_network(spare.eval(), to_device(floats_as(x, like.dtype), like.device))


def _first_that_runs(forms: list[Any], sample: Any, net: nn.Module) -> Any:
    if len(forms) == 1:
        return forms[0]
    spare = copied(net)
    for form in forms:
        x = form.encode(sample)
        try:
            _try_out(spare, x)
        except _REFUSALS as error:
            if isinstance(error.__cause__, IndexError):
                raise  # The network does take tokens, but not these.
        else:
            return form
    # Fitting then reports the network's own complaint, about the likelier form.
    looks_up = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in net.modules())
    return forms[0 if looks_up or len(parts(x)) > 1 else -1]


def _encode(label: str, array: Array, part: Part, names: tuple[str, ...] | None) -> Tensor:
    """Only the number of axes is fixed: sequences and images may differ in size."""
    if array.ndim != len(part.shape) + 1:
        raise ValueError(
            f"{label} has rows of shape {array.shape[1:]}, but the model was fitted on {part.shape}"
        )
    if part.integers is None:
        return torch.from_numpy(np.array(as_numbers(label, array, names), order="C"))
    if array.dtype.kind not in "biu" and (as_numbers(label, array, names) % 1 != 0).any():
        raise ValueError(f"{label} has fractions, but the model was fitted on integers there")
    return torch.from_numpy(np.array(array, dtype=part.integers, order="C"))


def _describe(shape: tuple[int, ...]) -> str:
    if len(shape) > 1:
        return f"rows of shape {shape}"
    return f"{shape[0]} column{'s' * (shape[0] != 1)}"
