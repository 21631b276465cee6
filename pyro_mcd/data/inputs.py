"""The form of inputs that are arrays of numbers, learned at fitting and enforced afterwards."""

import inspect
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pyro_mcd._utils.limits import MAX_COLUMNS, check_limit
from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.rows import rows_among
from pyro_mcd.data.arrays import (
    Array,
    as_array,
    as_numbers,
    column_names,
    in_fitted_order,
    index_of,
    is_several,
)
from pyro_mcd.data.pairing import rows_of
from pyro_mcd.data.tables.missing import Codes, without_codes
from pyro_mcd.models.batch import ROW_BY_ROW, Batch
from pyro_mcd.models.frozen import spare_of
from pyro_mcd.models.probe import REFUSALS, try_out


class Part(NamedTuple):
    """The shape of one row of an array, and the integer type that it is kept in, if any."""

    shape: tuple[int, ...]
    integers: str | None = None


@dataclass(frozen=True)
class ArrayInputs:
    """One array, or several in a tuple or, with `keys`, in a dict.

    One array may have a key too, if it came alone in a dict. `names` are the columns' names, if the
    user gave any. The `missing` codes are refused, as NaN is.
    """

    parts: tuple[Part, ...]
    names: tuple[str, ...] | None = None
    keys: tuple[str, ...] | None = None
    several: bool = False
    # Whether the user gave one axis, of which `encode` makes a column.
    flat: bool = field(default=False, compare=False)
    missing: Codes = ()

    @classmethod
    def of(cls, x: Any, net: nn.Module | None = None) -> Self:
        """Integers become floats unless `net` runs on them as they are, as an embedding does."""
        if net is None and is_several(x):
            raise ValueError(
                f"x is a {type(x).__name__} of arrays, which only a network of your own can take: "
                "pass net=, or make x one array or DataFrame"
            )
        forms = cls.candidates(x)
        if net is None:
            size = math.prod(forms[-1].parts[0].shape)
            check_limit("columns", size, MAX_COLUMNS, "leave some out, or pass net=")
        elif isinstance(x, Mapping):
            with spare_of(net) as spare:
                return cls._of_mapping(x, spare)
        elif len(forms) > 1:
            with spare_of(net) as spare:
                return _first_that_runs(x, spare)[0]
        return forms[-1]

    @staticmethod
    def _of_mapping(x: Mapping[str, Any], spare: nn.Module) -> Any:
        """The first of these that runs: all its entries, those that `forward` names, or one."""
        whole, error = _first_that_runs(x, spare)
        arguments = list(inspect.signature(spare.forward).parameters)
        if error is None or x.keys() <= set(arguments):
            return whole
        if named := {key: part for key, part in x.items() if key in arguments}:
            found = _first_that_runs(named, spare)[0]
        else:
            tried = {key: _first_that_runs(part, spare) for key, part in x.items()}
            errors = {key: fault for key, (_, fault) in tried.items() if fault}
            # A function of tensors was given the dict, so the fault lies with its only entry.
            is_only = len(x) == 1 and isinstance(error, TypeError | AttributeError)
            if len(keys := [key for key in x if is_only or key not in errors]) != 1:
                raise ValueError(
                    f"x has the keys {list(x)}, but the network's forward takes {arguments}. Name "
                    f"the keys after those arguments. On the whole dict it fails with: {error}."
                    + "".join(f" On {key!r} alone it fails with: {e}." for key, e in errors.items())
                )
            found = replace(tried[keys[0]][0], keys=tuple(keys))
        if unused := [key for key in x if key not in found.keys]:
            notify(f"The network gets {list(found.keys)} of x, and not {unused}.")
        return found

    @classmethod
    def candidates(cls, x: Any) -> list[Self]:
        """The forms in which the user's code might want `x`: integers first, and floats last."""
        if not is_several(x):
            array, names = as_array("x", x), column_names(x)
            floats = cls((Part(array.shape[1:] or (1,)),), names, flat=array.ndim == 1)
            return [*(cls((part,), names) for part in _candidate_types(array)[:-1]), floats]
        keys = tuple(x) if isinstance(x, Mapping) else None
        choices = itertools.product(*map(_candidate_types, _arrays(x, keys).values()))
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
        labelled = _arrays(x, self.keys)
        if len(labelled) != len(self.parts):
            raise ValueError(f"x has {len(labelled)} parts, but the model takes {len(self.parts)}")
        tensors = [
            _encode(label, as_array(label, without_codes(values, self.missing)), part, None)
            for (label, values), part in zip(labelled.items(), self.parts, strict=True)
        ]
        return tuple(tensors) if self.keys is None else dict(zip(self.keys, tensors, strict=True))

    def _encode_one(self, x: Any) -> Tensor:
        (part,) = self.parts
        if self.keys and isinstance(x, Mapping):
            (x,) = _arrays(x, self.keys).values()
        if isinstance(x, pd.Series) and x.name is not None and part.shape == (1,):
            x = x.to_frame()
        x = without_codes(in_fitted_order("x", x, self.names), self.missing)
        numeric = isinstance(x, pd.DataFrame) and all(dtype.kind in "biuf" for dtype in x.dtypes)
        array = as_array("x", x.to_numpy(dtype=np.float64, na_value=np.nan) if numeric else x)
        shape = array.shape[1:] or (1,)
        if self.is_table and shape != part.shape:
            found = f"rows of shape {shape}" if len(shape) > 1 else _columns(shape[0])
            hint = "; pass a single row as a table of one row" if array.shape == part.shape else ""
            fitted = _columns(*part.shape)
            raise ValueError(f"x has {found}, but the model was fitted on {fitted}{hint}")
        with rows_among(index_of(x)):
            rows = array.reshape(-1, *shape) if self.is_table else array
            return _encode("x", rows, part, self.names)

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


def _arrays(x: Any, keys: tuple[str, ...] | None) -> dict[str, Array]:
    """The parts of a tuple, or those of a dict that have these keys, by their names in messages."""
    if keys is None and not isinstance(x, tuple | list):
        raise ValueError(f"the model takes a tuple of arrays, but x is a {type(x).__name__}")
    if missing := [key for key in keys or () if not isinstance(x, Mapping) or key not in x]:
        raise ValueError(f"x must be a dict with the keys {list(keys or ())}, but lacks {missing}")
    arrays = {f"x[{key!r}]": as_array(f"x[{key!r}]", x[key]) for key in keys or range(len(x))}
    if len(set(map(len, arrays.values()))) > 1:
        listed = ", ".join(f"{label} has {len(array)}" for label, array in arrays.items())
        raise ValueError(f"the parts of x differ in their number of rows: {listed}. {ROW_BY_ROW}")
    return arrays


def _candidate_types(array: Array) -> list[Part]:
    """The types in which a network might want this array, with floats last."""
    own = {"b": ["bool"], "i": ["int64"], "u": ["int64"]}.get(array.dtype.kind, [])
    return [Part(array.shape[1:], kind) for kind in (*own, None)]


def _first_that_runs(x: Any, spare: nn.Module) -> tuple[Any, Exception | None]:
    """Of the forms that `x` may have. If none does, the likeliest, with the network's complaint."""
    forms, sample, errors = ArrayInputs.candidates(x), rows_of(x, slice(2)), []
    for form in forms:
        try:
            try_out(spare, form.encode(sample))
        except REFUSALS as error:
            if isinstance(error.__cause__, IndexError):
                return form, error  # The network does take tokens, but not these.
            errors.append(error)
        else:
            return form, None
    looks_up = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in spare.modules())
    likeliest = 0 if looks_up or len(forms[0].parts) > 1 else -1
    return forms[likeliest], errors[likeliest]


def count_rows(x: Any) -> int:
    refuse_graphs(x)
    if not is_several(x):
        return len(x if isinstance(x, pd.DataFrame) else as_array("x", x))
    return len(next(iter(_arrays(x, tuple(x) if isinstance(x, Mapping) else None).values())))


def refuse_graphs(x: Any) -> None:
    """Those of PyTorch Geometric and DGL, alone or among other inputs."""
    some = x[:8] if isinstance(x, list | tuple) else x.values() if isinstance(x, dict) else [x]
    for each in (each for each in some if not hasattr(each, "shape")):
        if hasattr(each, "num_nodes") or hasattr(each, "edge_index"):
            raise ValueError(f"x holds graphs as a {type(each).__name__}, not arrays. {ROW_BY_ROW}")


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


def _columns(count: int) -> str:
    return f"{count} column{'s' * (count != 1)}"
