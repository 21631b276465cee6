"""Keeping the recorded, traced and compiled forms of recent steps."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

KEPT_STEPS = 64
_kept: OrderedDict[Hashable, Any] = OrderedDict()


def reused(form: str, key: Hashable | None, inputs: Sequence[Tensor], make: Callable[[], T]) -> T:
    """What `make` gave for this key and inputs of these shapes. Without a key, nothing is kept."""
    if key is None:
        return make()
    layout = tuple((t.shape, t.stride(), t.dtype, t.device) for t in inputs)
    autocasts = torch.is_autocast_enabled(inputs[0].device.type)
    key = form, key, layout, torch.get_num_threads(), autocasts
    if key not in _kept:
        _kept[key] = make()
        if len(_kept) > KEPT_STEPS:
            _kept.popitem(last=False)
    _kept.move_to_end(key)
    return _kept[key]
