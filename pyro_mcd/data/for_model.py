"""Rows for a hand-written model, which gets them as they are and says what its targets are."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from pyro_mcd._utils.global_state import seeded
from pyro_mcd._utils.notices import collected_notices
from pyro_mcd._utils.rows import rows_among
from pyro_mcd.data.arrays import as_array, check_same_rows, index_of
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.inputs import ArrayInputs
from pyro_mcd.data.pairing import known_targets, split_off, without_target
from pyro_mcd.data.problem import Problem
from pyro_mcd.data.reading import read_rows
from pyro_mcd.data.targets import Targets, holds_labels
from pyro_mcd.likelihoods.base import Kind
from pyro_mcd.models.batch import count_examples, take, to_device
from pyro_mcd.models.hand_written.checks import MisfitError, checked, explained, tried_out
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
    with collected_notices():  # Reading the rows says it again.
        known, kept = known_targets(y)
    kind: Kind = "class" if array[:1].size == 1 else "binary"
    labels = Targets.of(known, kind) if holds_labels(y) else None
    with rows_among(kept):
        numbers = (labels or Targets.of(known, "real")).encode(known).double().to(device)
    for inputs in ArrayInputs.candidates(x):
        rows = inputs.encode(x)
        check_same_rows(y, count_examples(rows), index_of(x))
        rows = to_device(rows if kept is None else take(rows, kept), device)
        signature = CallSignature(inputs.flat, array.ndim == 1)
        try:
            model = tried_out(function, rows, numbers, signature, trained=trained)
        except MisfitError as error:
            errors.append(error)
            continue
        if kept is not None:
            _check_nothing_is_lost(model)
        return read_rows(x, y, encoders=(inputs, _targets(known, labels, model)))
    raise errors[-1]


def _check_nothing_is_lost(model: HandWritten) -> None:
    """A row with no target is set aside, with all its terms."""
    with suppress(MisfitError), explained(""):  # The fuller checks say what is wrong.
        model.find_row_terms()
    if others := sorted(model.row_axes.keys() - {model.signature.observed}):
        raise ValueError(
            f"y is missing in some rows, which still have the terms {others}. To keep those, give "
            "such rows any number as y, and hide it by poutine.mask."
        )


def _targets(y: Any, labels: Targets | None, model: HandWritten) -> Targets:
    kind, count = model.kind, model.class_count
    if not count and labels:
        name = model.signature.observed
        raise ValueError(f"y holds labels, but the site {name!r} observes numbers")
    targets = replace(Targets.of(y, "real"), kind=kind, as_given=labels is None)
    if not count:
        return targets
    # Numbers are the distribution's own classes, so they are never renumbered.
    classes: Any = np.arange(count)
    if labels is not None:
        classes = labels.widened(y, count).classes
        if len(classes) != count:
            raise ValueError(f"y has {len(classes)} classes, but the model has {count}")
    return replace(targets, columns=count if kind == "class" else targets.columns, classes=classes)


def problem_for(
    function: Callable[..., Any], data: Dataset, device: torch.device, *, trained: bool = False
) -> Problem:
    x, y, targets = to_device(data.x, device), data.y.to(device), data.targets
    flat_x = isinstance(data.inputs, ArrayInputs) and data.inputs.flat
    model = tried_out(function, x, y, CallSignature(flat_x, targets.flat), trained=trained)
    if model.kind != targets.kind:
        raise ValueError(
            f"the models treat y in different ways ({model.kind}, {targets.kind}), so their log "
            "densities cannot be compared"
        )
    model.masks_missing = data.has_gaps
    model = checked(model, x, y)
    # A size such as `x.max() + 1` may be right for all the rows tried so far, and not for new ones.
    with suppress(MisfitError), explained(""), seeded(0, device):
        model.run(model.typical_values(), to_device(data.inputs.example(), device))
    return Problem.for_model(data, model)
