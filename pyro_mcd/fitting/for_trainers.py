"""What other libraries' trainers expect of a module: its signature, its state and its ranks."""

import functools
import inspect
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.utils._pytree import tree_map_only

from pyro_mcd._utils.global_state import seeded, spawn_seed


@functools.cache
def with_signature(base: type[nn.Module], kind: type[nn.Module]) -> Any:
    """A subclass of `base` whose `forward` shows the arguments of that of `kind`.

    Hugging Face's `Trainer` reads them from the class, to find the columns and the labels.
    """

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return base.forward(self, *args, **kwargs)

    def reduce(self: nn.Module) -> tuple[Any, ...]:
        return _blank, (base, kind), self.__getstate__()

    forward.__signature__ = inspect.signature(kind.forward)  # type: ignore[attr-defined]
    members = {"forward": forward, "__reduce__": reduce, "__module__": base.__module__}
    return type(base.__name__ + kind.__name__, (base,), members)


def _blank(base: Any, kind: Any) -> Any:
    return object.__new__(with_signature(base, kind))


def save_each_tensor_once(module: nn.Module) -> None:
    """safetensors refuses tied tensors, and the empty stand-ins that some layers would save."""
    module.register_state_dict_post_hook(_drop_repeats)
    module.register_load_state_dict_pre_hook(_restore_repeats)


def _repeats(module: nn.Module, prefix: str) -> Iterator[tuple[str, str]]:
    """Each later name of a tensor, with its first."""
    first: dict[int, str] = {}
    for name, tensor in chain(
        module.named_parameters(remove_duplicate=False),
        module.named_buffers(remove_duplicate=False),
    ):
        if first.setdefault(id(tensor), name) != name:
            yield prefix + name, prefix + first[id(tensor)]


def _drop_repeats(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for later, first in _repeats(module, prefix):
        if first in state:
            state.pop(later, None)
    for name, value in list(state.items()):
        if name.startswith(f"{prefix}network.net.") and getattr(value, "is_meta", False):
            del state[name]


def _restore_repeats(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for later, first in _repeats(module, prefix):
        if first in state:
            state.setdefault(later, state[first])


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def run_as_rank(module: nn.Module, run: Callable[[], Any]) -> Any:
    """With noise of this rank's own, although trainers give all the ranks one seed.

    Its outputs depend on every parameter. `DistributedDataParallel` would otherwise take those
    that only the KL reaches for unused, and fail when their gradients came.
    """
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    seed = spawn_seed(int(torch.randint(2**62, (), device="cpu")), distributed.get_rank())
    with seeded(seed, *{parameter.device for parameter in trained}):
        output = run()
    if not (trained and torch.is_grad_enabled()):
        return output
    zero = _Zero.apply(*trained)
    return tree_map_only(Tensor, lambda t: t + zero.to(t) if t.requires_grad else t, output)


class _Zero(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)
