"""Activation checkpointing inside a network, which runs parts of it again after the call."""

import inspect
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from pyro_mcd.models.running import DropoutOff

_REENTRANT = CheckpointFunction.forward.__code__
# Torch has no public way to ask whether a checkpoint is open.
_saving_hooks = partial(torch._C._autograd._top_saved_tensors_default_hooks, True)


class Recomputing(TorchFunctionMode):
    """Has each checkpoint that is opened within it run again inside `context()`."""

    def __init__(self, context: Callable[[], AbstractContextManager[Any]]) -> None:
        super().__init__()
        self._context = context
        self._seen = {None if torch.compiler.is_compiling() else _saving_hooks()}

    @property
    def has_checkpoints(self) -> bool:
        return len(self._seen) > 1

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if torch.compiler.is_compiling():
            # The compiler keeps the weights itself, but hides a checkpoint's calls from modes.
            if str(getattr(func, "__name__", "")) == "tag_activation_checkpoint":
                args = [partial(_within, DropoutOff, args[0]), *args[1:]]
            return func(*args, **kwargs or {})
        if (hooks := _saving_hooks()) not in self._seen:
            self._seen.add(hooks)
            if frame := inspect.isfunction(hooks[1]) and _frame_of(hooks[1]):
                frame.recompute_fn = partial(_within, self._context, frame.recompute_fn)
        if not torch.is_grad_enabled():
            _refuse_reentrant()
        return func(*args, **kwargs or {})


# After a graph break, torch.compile would compile these alone, and mistake one `func` for another.
for _mode in (Recomputing, DropoutOff):
    _skip = eval_frame._FrameAction.SKIP
    _never = eval_frame._FrameExecStrategy(_skip, _skip)
    eval_frame.set_code_exec_strategy(_mode.__torch_function__.__code__, _never)


def _frame_of(unpack: Any) -> Any:
    found = inspect.getclosurevars(unpack).nonlocals.values()
    return next((each for each in found if hasattr(each, "recompute_fn")), None)


def _within(context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with context():
        return function(*args, **kwargs)


def _refuse_reentrant() -> None:
    if any(frame.f_code is _REENTRANT for frame, _ in traceback.walk_stack(sys._getframe())):
        raise ValueError(
            "a reentrant checkpoint would run again without this call's weights: give "
            "torch.utils.checkpoint use_reentrant=False"
        )
