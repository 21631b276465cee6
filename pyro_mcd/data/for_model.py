"""Rows for a hand-written model, which gets them as they are and says what its targets are."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pyro_mcd._utils.global_state import seeded
from pyro_mcd.data.arrays import as_array
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.inputs import ArrayInputs
from pyro_mcd.data.problem import Problem
from pyro_mcd.data.targets import Targets, holds_labels
from pyro_mcd.likelihoods.base import Kind
from pyro_mcd.models.batch import to_device
from pyro_mcd.models.hand_written.checks import MisfitError, checked, explained, tried_out
from pyro_mcd.models.hand_written.model import CallSignature, HandWritten


def encoders_for(
    function: Callable[..., Any],
    x: Any,
    y: Any,
    device: torch.device,
    *,
    trained: bool,
    lacks_targets: bool,
) -> tuple[ArrayInputs, Targets]:
    """Integers stay integers, unless the model fails on them."""
    array, errors = as_array("y", y), []
    kind: Kind = "class" if array[:1].size == 1 else "binary"
    labels = Targets.of(y, kind) if holds_labels(y) else None
    numbers = (labels or Targets.of(y, "real")).encode(y).double().to(device)
    for inputs in ArrayInputs.candidates(x):
        rows = to_device(inputs.encode(x), device)
        signature = CallSignature(inputs.flat, array.ndim == 1)
        try:
            model = tried_out(function, rows, numbers, signature, trained=trained)
        except MisfitError as error:
            errors.append(error)
            continue
        if lacks_targets:
            _check_nothing_is_lost(model)
        return inputs, _targets(y, labels, model)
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
