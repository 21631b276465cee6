"""Networks whose `forward` calls `autograd.grad`, as a force field's does."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from pyro_mcd.models.batch import Batch, each


class _Needs(NamedTuple):
    """Whether autograd must be on, and whether the caller must make the inputs require it."""

    autograd: bool = False
    marked_inputs: bool = False


# Each network's first call shows these.
_needs: WeakKeyDictionary[nn.Module, _Needs] = WeakKeyDictionary()


def takes_gradients(net: nn.Module) -> bool:
    """Of a network that has been run."""
    return _needs.get(net, _Needs()).autograd


def with_needed_gradients(net: nn.Module, call: Callable[[Batch], Any], x: Batch) -> Any:
    """`call` on a copy of `x`, with autograd on if the network needs it even to predict."""
    if net not in _needs:
        try:
            with _OnGradient(_stop):
                output = call(each(torch.clone, x))
            _needs[net] = _Needs()
            return output
        except _GradientTaken as taken:
            (_needs[net],) = taken.args
    if not (needs := _needs[net]).autograd:
        return call(each(torch.clone, x))
    is_differentiated = torch.is_grad_enabled()

    def gradient(*args: Any, **kwargs: Any) -> Any:
        # With `create_graph=self.training`, the curvature would see no dependence on the weights.
        if is_differentiated:
            kwargs |= {"create_graph": True, "retain_graph": True}
        return torch.autograd.grad(*args, **kwargs)

    with torch.inference_mode(False), torch.enable_grad(), _OnGradient(gradient):
        x = each(torch.clone, x)
        if needs.marked_inputs:
            x = each(lambda part: part.requires_grad_(part.is_floating_point()), x)
        output = call(x)
    return output if is_differentiated else tree_map_only(Tensor, Tensor.detach, output)


class _GradientTaken(BaseException):
    """It is no `Exception`, so that the network's own code does not catch it."""


def _stop(outputs: Any, inputs: Sequence[Tensor], **kwargs: Any) -> None:
    raise _GradientTaken(_Needs(True, not all(part.requires_grad for part in inputs)))


class _OnGradient(TorchFunctionMode):
    """Calls a function in place of `autograd.grad`."""

    def __init__(self, instead: Callable[..., Any]) -> None:
        super().__init__()
        self._instead = instead

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return (self._instead if func is torch.autograd.grad else func)(*args, **kwargs or {})
