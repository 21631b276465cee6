"""Targets that are images or sequences, whose form comes from the network's output."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pyro_mcd._utils.notices import notify
from pyro_mcd.data.arrays import Array, as_array
from pyro_mcd.data.inputs import output_shape
from pyro_mcd.data.targets import Targets
from pyro_mcd.likelihoods.base import Kind
from pyro_mcd.models.batch import Batch, floats_as, parts, take
from pyro_mcd.models.layers import copied
from pyro_mcd.models.layout import IGNORED, Layout
from pyro_mcd.models.profile import Profile


class TargetOptions(NamedTuple):
    """What the user has said of their targets. `width` is the likelihood's, for one column."""

    kind: Kind | None = None
    width: int = 1
    class_axis: int | None = None
    ignore_index: int = IGNORED


def find_dense_targets(
    y: Any, options: TargetOptions, net: nn.Module | None, rows: Batch, streamed: bool = False
) -> Targets | None:
    """None if y is one value, or a few columns, for each row."""
    if net is None or (array := as_array("y", y)).ndim < 2:
        return None
    output = output_shape(net, rows)
    if array.ndim > 2 and not output[0]:
        # The network refused these rows, and profiling it raises the error that says why.
        Profile.of(copied(net).cpu().float(), floats_as(rows, torch.float32))
    # One value for each step of a sequence looks like columns, until NaN pads it.
    steps = any(part.dim() > 2 for part in parts(rows)) and pd.isna(array).any() and not streamed
    if max(len(output), array.ndim) == 2 and not steps:
        return None
    targets = dense_targets(array, output, options)
    check_not_inputs(take(rows, slice(8)), targets.encode(array[:8]), targets)
    return targets


def dense_targets(y: Array, output: Sequence[int], options: TargetOptions) -> Targets:
    """`output` is the shape that the network gives for a few of the rows of `y`."""
    output, kind = (len(y), *output[1:]), options.kind
    if kind is None and y.dtype.kind in "biu":
        kind = "class" if np.prod(output) > y.size else "binary"
        if kind == "binary" and not np.isin(y, [0, 1, options.ignore_index]).all():
            kind = "real"
    kind = kind or "real"
    layout = Layout.of(
        output, y.shape, None if kind == "class" else options.width, options.class_axis
    )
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
