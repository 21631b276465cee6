"""Targets that are images or sequences, whose form comes from the network's output."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_mcd._utils.notices import notify
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.one_hot import one_hot_axis
from pyro_mcd.data.targets import Targets
from pyro_mcd.likelihoods.base import Kind
from pyro_mcd.models.batch import Batch, parts
from pyro_mcd.models.layout import IGNORED, Layout


class TargetOptions(NamedTuple):
    """What the user has said of their targets. `width` is the likelihood's, for one column."""

    kind: Kind | None = None
    width: int = 1
    class_axis: int | None = None
    ignore_index: int = IGNORED


def dense_targets(y: Array, output: Sequence[int], options: TargetOptions) -> Targets:
    """`output` is the shape that the network gives for a few of the rows of `y`."""
    output, kind = (len(y), *output[1:]), options.kind
    class_axis = options.class_axis
    if kind in (None, "class") and y.shape == output and (axis := one_hot_axis(y, class_axis)):
        y, kind, class_axis = y.argmax(axis), "class", axis
    if kind is None and y.dtype.kind in "biu":
        kind = "class" if np.prod(output) > y.size else "binary"
        if kind == "binary" and not np.isin(y, [0, 1, options.ignore_index]).all():
            kind = "real"
    kind = kind or "real"
    layout = Layout.of(output, y.shape, None if kind == "class" else options.width, class_axis)
    classes = {"class": np.arange(layout.width), "binary": np.arange(2)}.get(kind)
    columns = layout.width if kind == "class" else 1
    return Targets(kind, columns, False, None, classes, options.ignore_index, layout)


def check_not_inputs(x: Batch, y: Tensor, targets: Targets) -> None:
    """Hugging Face's causal models shift their labels inside their own loss, which is not used."""
    tokens = (part for part in parts(x) if part.dtype == torch.int64 and part.shape == y.shape)
    if targets.kind == "class" and any(((t == y) | (y == IGNORED)).all() for t in tokens):
        notify(
            "The labels are the input tokens themselves. Each position is scored on its own label, "
            "so for next-token prediction shift them: inputs[:, :-1] and labels[:, 1:]."
        )
