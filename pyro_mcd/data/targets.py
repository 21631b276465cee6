"""The form of the user's targets: numbers, counts or classes."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_mcd._utils.limits import MAX_CLASSES, check_limit
from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.rows import RowError, rows_among
from pyro_mcd.data.arrays import (
    Array,
    as_array,
    as_numbers,
    column_names,
    in_fitted_order,
    index_of,
)
from pyro_mcd.data.one_hot import class_indices, hot_places, one_hot_axis
from pyro_mcd.data.tables.kinds import check_not_censored, spelled_numbers, spells_numbers
from pyro_mcd.data.tables.missing import Codes, without_codes
from pyro_mcd.likelihoods.base import Kind
from pyro_mcd.models.layout import IGNORED, Layout, is_observed

MAX_INTEGER_CLASSES = 20


@dataclass(frozen=True, eq=False)
class Targets:
    """`columns` counts the target's columns or, for the kind "class", its classes.

    A dense target has a `layout`, and one column for each of its elements. Targets are taken
    `as_given` for a hand-written model, which alone knows which of them it masks.
    """

    kind: Kind
    columns: int
    flat: bool
    names: tuple[str, ...] | None
    classes: Array | None
    ignore_index: int = IGNORED
    layout: Layout | None = None
    as_given: bool = False
    missing: Codes = ()

    @classmethod
    def of(cls, y: Any, kind: Kind | None = None, ignore_index: int = IGNORED) -> Self:
        """Describe `y` as the likelihood's `kind` of target or, without one, by its type."""
        array = as_array("y", y)
        if array.ndim > 2:
            raise ValueError(
                f"y must have shape (rows,) or (rows, outputs), got {array.shape}. An image or a "
                "sequence as a target needs a net= whose output has that shape."
            )
        flat, names = array.ndim == 1, column_names(y)
        table = array.reshape(len(array), -1)
        if len(empty := np.flatnonzero(pd.isna(table).all(0))):
            column = names[empty[0]] if names else int(empty[0])
            raise ValueError(f"y is missing in every row of the column {column!r}")
        if kind in (None, "class") and one_hot_axis(table):
            is_named = isinstance(y, pd.DataFrame) and y.columns.is_unique and y.columns.nlevels < 2
            classes = np.array(y.columns) if is_named else np.arange(table.shape[1])
            check_limit("classes", len(classes), MAX_CLASSES, "is y an identifier?")
            return cls("class", len(classes), True, None, classes, ignore_index)
        kind = kind or _infer_kind(y, table, ignore_index)
        if kind in ("real", "count"):
            return cls(kind, table.shape[1], flat, names, None)
        if kind == "class" and table.shape[1] > 1:
            raise ValueError(
                f"a categorical likelihood takes one column of labels, got {table.shape[1]} that "
                "are not one-hot; use likelihood='bernoulli' for several yes-or-no columns"
            )
        classes = _classes(y, table[~pd.isna(table)])
        if classes.dtype.kind in "iuf" and len(classes) > 2:
            classes = classes[classes != ignore_index]
        if len(classes) < 2:
            raise ValueError(f"y has only one class, {classes.tolist()[0]!r}")
        check_limit("classes", len(classes), MAX_CLASSES, "is y a quantity, or an identifier?")
        if kind == "binary" and len(classes) > 2:
            raise ValueError(f"a Bernoulli likelihood needs two classes, but y has {len(classes)}")
        columns = len(classes) if kind == "class" else table.shape[1]
        return cls(kind, columns, flat, names, classes, ignore_index)

    def widened(self, y: Any, outputs: int) -> Self:
        """With a class for each output, if `y` has that many categories or holds their indices."""
        assert self.classes is not None
        classes = _categories(y)
        if classes is None and self.classes.dtype.kind in "iu":
            classes = np.arange(outputs)
        if outputs <= self.columns or classes is None or len(classes) != outputs:
            return self
        if not pd.Index(self.classes).isin(classes).all():
            return self
        notify(
            f"The network has {outputs} outputs, but y shows only {self.columns} of the classes."
        )
        return replace(self, columns=outputs, classes=classes)

    def encode(self, y: Any) -> Tensor:
        """Class indices of shape (rows, *positions), or else float64 with a last axis of columns.

        What is missing or ignored is `IGNORED` among indices, and else NaN.
        """
        y = without_codes(y, self.missing)
        if self.layout is not None:
            return self._encode_dense(as_array("y", y), self.layout)
        with rows_among(index_of(y)):
            return self._encode_columns(y)

    def _encode_columns(self, y: Any) -> Tensor:
        is_named = self.names and self.names[0] in (column_names(y) or ())
        if self.kind == "class" and not (self.as_given or is_named):
            assert self.classes is not None
            if (indices := class_indices(y, self.classes)) is not None:
                return torch.from_numpy(indices)
        array = as_array("y", in_fitted_order("y", y, self.names))
        expected = 1 if self.kind == "class" else self.columns
        if array.ndim > 2 or array[:1].size != expected:
            raise ValueError(f"y has shape {array.shape}, but the model has {expected} target(s)")
        table = array.reshape(len(array), expected)
        if self.classes is not None and not self.as_given:
            codes = torch.from_numpy(self._codes(table))
            return codes[:, 0] if self.kind == "class" else codes.double().where(codes >= 0, np.nan)
        if expected == 1 and pd.api.types.infer_dtype(table.ravel()) == "string":
            table = spelled_numbers(pd.Series(table[:, 0], index_of(y), name="y"))[:, None]
        numbers = as_numbers("y", table, self.names, may_lack=True).astype(np.float64, order="C")
        if self.kind == "class" and (wrong := numbers % 1 > 0).any():
            raise ValueError(f"y has the label {numbers[wrong][0]:g}, which is no class's index")
        if self.kind == "class":
            return torch.from_numpy(numbers[:, 0]).nan_to_num(IGNORED).long()
        if self.kind == "binary":
            numbers[numbers == self.ignore_index] = np.nan
        wrong = (numbers < 0) | (numbers % 1 > 0)
        if self.kind == "count" and not self.as_given and wrong.any():
            needs = "a likelihood for counts needs whole, non-negative counts"
            raise RowError(
                f"{needs}, but y has {numbers[wrong][0]:g} at", wrong.any(1).argmax(), ""
            )
        return torch.from_numpy(numbers)

    def _encode_dense(self, array: Array, layout: Layout) -> Tensor:
        axis = layout.axis
        if self.kind == "class" and axis and array.ndim == layout.axes + 2 - layout.shares_axis:
            places = hot_places(array, axis) if array.shape[axis] == layout.width else None
            if places is not None:
                return torch.from_numpy(np.expand_dims(places, [axis] * layout.shares_axis))
        if array.ndim != layout.axes + 1 or array.dtype.kind not in "biuf":
            raise ValueError(
                f"y must be numbers with {layout.axes + 1} axes, but has the shape {array.shape} "
                f"and the type {array.dtype}"
            )
        values = torch.from_numpy(array.astype(np.float64))
        if self.classes is not None:
            values = values.where(values != self.ignore_index, np.nan)
        wrong, wanted = values.isinf(), "finite, or NaN to be left out"
        if self.kind != "real":
            top = np.inf if self.classes is None else len(self.classes)
            wrong |= (values < 0) | (values >= top) | (values % 1 > 0)
            wanted = f"a class from 0 to {top - 1}, or the ignore_index, {self.ignore_index}"
            wanted = "a count" if self.classes is None else wanted
        if wrong.any():
            place = tuple(wrong.nonzero()[0].tolist())
            raise ValueError(f"y is {array[place]} at {place}, but must be {wanted}")
        return values.nan_to_num(IGNORED).long() if self.kind == "class" else values[..., None]

    def decode(self, y: Tensor) -> Array:
        """The inverse of `encode`."""
        if self.classes is None or self.as_given:
            return self.like_targets(y).numpy()
        return self.labels_of(y.double().where(is_observed(y), np.nan))

    def labels_of(self, codes: Tensor) -> Array:
        """NaN becomes the ignored label."""
        assert self.classes is not None
        shaped = self.like_targets(codes).numpy()
        if self.kind == "class" and not self.flat and self.layout is None:
            shaped = shaped[:, None]
        labels, missing = self.classes[np.nan_to_num(shaped).astype(int)], np.isnan(shaped)
        if not missing.any():
            return labels
        mixed = labels if labels.dtype.kind in "if" else labels.astype(object)
        return np.where(missing, self.ignore_index, mixed)

    def like_targets(self, values: Tensor) -> Tensor:
        """A value for each encoded element, without the axis of columns if the user had none."""
        has_one = self.kind != "class" and (self.flat or self.layout is not None)
        return values.squeeze(-1) if has_one else values

    def like_means(self, values: Tensor) -> Tensor:
        """The same, or a value for each class on the axis where the network has its logits."""
        if self.kind == "class" and self.layout is not None:
            return self.layout.as_output(values)
        return self.like_targets(values)

    def _codes(self, table: Array) -> Array:
        assert self.classes is not None
        known = self.classes.tolist()
        index = {self.ignore_index: IGNORED} | {label: code for code, label in enumerate(known)}
        try:
            cells = zip(table.ravel().tolist(), pd.isna(table).ravel().tolist(), strict=True)
            codes = [IGNORED if missing else index[label] for label, missing in cells]
        except KeyError as error:
            raise ValueError(
                f"y has the label {error}, which is not among the classes {known}"
            ) from None
        return np.array(codes, dtype=np.int64).reshape(table.shape)


def holds_labels(y: Any) -> bool:
    """Whether its type alone says so."""
    cells = as_array("y", y).ravel()
    held = pd.api.types.infer_dtype(cells[~pd.isna(cells)])
    types = y.dtypes if isinstance(y, pd.DataFrame) else [getattr(y, "dtype", None)]
    is_categorical = all(isinstance(dtype, pd.CategoricalDtype) for dtype in types)
    return is_categorical or held in ("string", "bytes", "boolean")


def check_one_kind(y: Any, kind: Kind | None) -> None:
    """A likelihood treats all columns alike. One that is named may take booleans for numbers."""
    if not isinstance(y, pd.DataFrame) or kind in ("class", "binary"):
        return
    labels = [n for n, c in y.items() if holds_labels(c) and not (kind and c.dtype.kind == "b")]
    if 0 < len(labels) < y.shape[1]:
        raise ValueError(
            f"y holds labels in the columns {labels}, and numbers in the others. Fit the two kinds "
            "apart, or convert the columns to one type."
        )


def _infer_kind(y: Any, table: Array, ignore_index: int) -> Kind:
    labels: Kind = "class" if table.shape[1] == 1 else "binary"
    rows, table = len(table), table[~pd.isna(table)]
    if holds_labels(y):
        if _categories(y) is None and labels == "class":
            check_not_censored(pd.Series(as_array("y", y).ravel(), index_of(y), name="y"))
        distinct = len(pd.unique(table.ravel()))
        if distinct > max(MAX_INTEGER_CLASSES, rows // 2):
            raise ValueError(
                f"y has {distinct} distinct labels in {rows} rows. If they are numbers "
                "stored as text, convert them or name a likelihood for numbers; if they are "
                "classes, pass likelihood='categorical'."
            )
        if distinct > 2 and _categories(y) is None and spells_numbers(pd.Series(table.ravel())):
            notify(
                f"y is text that spells numbers, and its {distinct} values are taken as classes. "
                "If they are quantities, convert them, or pass likelihood='gaussian' or the like."
            )
        return labels
    if pd.api.types.infer_dtype(table.ravel()) != "integer":
        return "real"  # Anything that is not a number is then refused, with its row.
    values = np.unique(table)
    if len(rest := values[values != ignore_index]) > 1 and (rest[0], rest[1]) in ((0, 1), (1, 2)):
        values = rest
    numbered = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    limit = min(MAX_INTEGER_CLASSES, rows // 2) if labels == "class" else 2
    if len(values) == 2 or (numbered and 2 < len(values) <= limit):
        notify(
            f"y holds {len(values)} distinct integers, so they are taken as classes. "
            "Pass likelihood='gaussian' or 'poisson' if they are quantities."
        )
        return labels
    notify(
        "y holds integers that do not look like class numbers, so this is a regression. "
        "Pass likelihood='categorical' for classes, or 'negative-binomial' for counts."
    )
    return "real"


def _categories(y: Any) -> Array | None:
    if isinstance(y, pd.DataFrame) and y.shape[1] == 1:
        y = y.iloc[:, 0]
    dtype = getattr(y, "dtype", None)
    return dtype.categories.to_numpy() if isinstance(dtype, pd.CategoricalDtype) else None


def _classes(y: Any, table: Array) -> Array:
    """`table` has the cells that are not missing."""
    if (categories := _categories(y)) is not None:
        return categories[pd.Index(categories).isin(table.ravel())]
    if table.dtype.kind == "f" and (as_numbers("y", table, None) % 1 != 0).any():
        raise ValueError("y holds fractional numbers, which cannot be class labels")
    try:
        return np.unique(table)
    except TypeError as error:
        raise ValueError("y mixes labels of different types, such as text and numbers") from error
