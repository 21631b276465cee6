"""Rows for a hand-written model, which gets them as they are and says what its targets are."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from pyro_mcd._utils.global_state import seeded
from pyro_mcd.data.arrays import as_array, check_same_rows, index_of
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.inputs import ArrayInputs
from pyro_mcd.data.pairing import split_off, without_target
from pyro_mcd.data.problem import Problem
from pyro_mcd.data.scaling import Scaling
from pyro_mcd.data.targets import Targets, holds_labels
from pyro_mcd.models.batch import count_examples, to_device
from pyro_mcd.models.hand_written.checks import (
    MisfitError,
    checked,
    explained,
    first_run,
    kind_of_target,
)
from pyro_mcd.models.hand_written.model import CallSignature, HandWritten


def dataset_for(
    function: Callable[..., Any],
    x: Any,
    y: Any,
    *,
    trained: bool = False,
    device: torch.device | None = None,
) -> Dataset:
    """Integers stay integers, unless the model fails on them."""
    if isinstance(x, DataLoader) or y is None:
        raise ValueError("model= needs x and y as arrays, and takes no DataLoader")
    x, y = split_off(x, y)
    x, errors = without_target(x, y), []
    array, device = as_array("y", y), device or torch.device("cpu")
    labels = (
        Targets.of(y, "class" if array[:1].size == 1 else "binary") if holds_labels(y) else None
    )
    numbers = labels.encode(y).double() if labels else Targets.of(y, "real").encode(y)
    for inputs in ArrayInputs.candidates(x):
        rows = inputs.encode(x)
        check_same_rows(y, count_examples(rows), index_of(x))
        try:
            model = first_run(
                function,
                to_device(rows, device),
                numbers.to(device),
                CallSignature(inputs.flat, array.ndim == 1),
                trained=trained,
            )
        except MisfitError as error:
            errors.append(error)
            continue
        return Dataset.of(x, y, form=(inputs, _targets(y, labels, model)))
    raise errors[-1]


def _targets(y: Any, labels: Targets | None, model: HandWritten) -> Targets:
    kind, count = kind_of_target(model)
    if not count and labels:
        raise ValueError(
            f"y holds labels, but the site {model.signature.observed!r} observes numbers"
        )
    targets = Targets.of(y, "real")
    if not count:
        return replace(targets, kind=kind)
    # Numbers are the distribution's own classes, so they are never renumbered.
    classes: Any = np.arange(count)
    if labels is not None:
        classes = labels.widened(y, count).classes
        if len(classes) != count:
            raise ValueError(f"y has {len(classes)} classes, but the model has {count}")
    columns = count if kind == "class" else targets.columns
    return replace(targets, kind=kind, columns=columns, classes=classes)


def problem_for(
    function: Callable[..., Any], data: Dataset, device: torch.device, *, trained: bool = False
) -> Problem:
    """With nothing standardised."""
    x, y, targets = to_device(data.x, device), data.y.to(device), data.targets
    signature = CallSignature(
        isinstance(data.inputs, ArrayInputs) and data.inputs.flat, targets.flat
    )
    model = first_run(function, x, y, signature, trained=trained)
    if (kind := kind_of_target(model)[0]) != targets.kind:
        raise ValueError(
            f"the models treat y in different ways ({kind}, {targets.kind}), so their log "
            "densities cannot be compared"
        )
    model = checked(model, x, y)
    # A size such as `x.max() + 1` may be right for all the rows tried so far, and not for new ones.
    with suppress(MisfitError), explained(""), seeded(0, device):
        model.observation(model.typical_values(), data.inputs.example())
    return problem_with(model, data)


def problem_with(model: HandWritten, data: Dataset) -> Problem:
    like = torch.empty(0, dtype=model.dtype, device=model.device)
    return replace(Problem.of(data, (None, Scaling.unchanged()), like), hand_written=model)
