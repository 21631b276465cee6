"""What a network brings that training leaves alone: frozen parameters, and constant buffers.

Copies of a network share its frozen parameters' memory, so nothing may write into those.
"""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map
from torch.utils.weak import WeakIdKeyDictionary

from pyro_mcd._utils.plain import Tensors, named_tensors
from pyro_mcd.models.once import Watching, memory_of, written_by

M = TypeVar("M", bound=nn.Module)

SAMPLED_NUMBERS = 64
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
# The parameters that their network has been seen to write into as it runs.
_rewritten = WeakIdKeyDictionary()


def shareable(net: nn.Module, frozen: Collection[str] | None = None) -> Tensors:
    """Those of the `frozen` parameters that a copy need not have of its own."""
    own = {
        id(parameter)
        for layer in net.modules()
        if vars(layer).get("max_norm") is not None  # It rewrites its weights as it runs.
        for parameter in layer.parameters()
    }
    return {
        name: p
        for name, p in net.named_parameters()
        if (not p.requires_grad if frozen is None else name in frozen)
        if type(p) is nn.Parameter and p.layout == torch.strided
        if id(p) not in own and p not in _rewritten
    }


def aliases(parameters: Iterable[Tensor]) -> dict[int, Any]:
    """For `deepcopy`. A new object over the same memory can be moved or converted by itself."""
    return {id(p): nn.Parameter(p.data, requires_grad=False) for p in parameters}


def sharing(net: M, frozen: Collection[str] | None = None) -> M:
    """A copy in which the `frozen` parameters, by default the network's, alone do not train."""
    # `deepcopy` refuses a tensor that has been computed from parameters.
    tensors = (t for m in net.modules() for t in vars(m).values() if isinstance(t, Tensor))
    memo = {id(t): t.detach().clone() for t in tensors if not t.is_leaf}
    copied = copy.deepcopy(net, memo | aliases(shareable(net, frozen).values()))
    for (name, theirs), own in zip(net.named_parameters(), copied.parameters(), strict=True):
        own.requires_grad_(theirs.requires_grad if frozen is None else name not in frozen)
        if theirs in _rewritten:
            _rewritten[own] = True
    return copied


@contextmanager
def spare_of(net: M, frozen: Collection[str] | None = None) -> Iterator[M]:
    """A copy to try out. What it writes into shared memory is undone, and is shared no more."""
    shared, spare = shareable(net, frozen), sharing(net, frozen)
    writes = _Writes(shared.values())
    try:
        with writes if shared else nullcontext():
            yield spare
    finally:
        for parameter, before in writes.undo:
            parameter.data.copy_(before)
            _rewritten[parameter] = True


class _Writes(Watching):
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        self._watched = [(memory_of(parameter), parameter) for parameter in parameters]
        self.undo: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if written := set(written_by(func, args, kwargs or {})):
            self.undo += [(p, p.data.clone()) for memory, p in self._watched if memory in written]
            self._watched = [each for each in self._watched if each[0] not in written]
        return func(*args, **kwargs or {})


class ReadAs(TorchFunctionMode):
    """Each use of these tensors gets them scaled or converted, so no whole copy is ever held."""

    def __init__(self, tensors: Iterable[Tensor], change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._changed, self._change = set(map(id, tensors)), change

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is nn.functional.embedding and id(args[1]) in self._changed:
            return self._change(func(*args, **kwargs or {}))  # It reads only a few rows.
        args, kwargs = tree_map(
            lambda each: self._change(each) if id(each) in self._changed else each,
            (args, kwargs or {}),
        )
        return func(*args, **kwargs)


class Frozen:
    """The frozen parameters and the buffers of a copy that `sharing` has just made."""

    def __init__(self, net: nn.Module) -> None:
        fixed = {name: t for name, t in named_tensors(net).items() if not t.requires_grad}
        self._checksums = {name: checksum(tensor) for name, tensor in fixed.items()}
        self.parameters = shareable(net)
        self._addresses = {name: p.data_ptr() for name, p in self.parameters.items()}

    def shared(self) -> Tensors:
        """Those that have not since been moved, converted or made to train."""
        return {
            name: p
            for name, p in self.parameters.items()
            if p.data_ptr() == self._addresses[name] and not p.requires_grad
        }

    def unchanged(self, tensors: Tensors) -> Tensors:
        """Those that have the values with which the network came."""
        known = {name: t for name, t in tensors.items() if name in self._checksums}
        return {name: t for name, t in known.items() if checksum(t) == self._checksums[name]}

    def check(self) -> None:
        """A version counter would miss a write through `.data`, as when an adapter is merged."""
        shared = {} if torch.compiler.is_compiling() else self.shared()
        if changed := sorted(shared.keys() - self.unchanged(shared).keys()):
            raise ValueError(
                f"your network's frozen parameter {changed[0]!r} has changed since this model was "
                "made. The two share their frozen parameters, so put the old values back. Next "
                "time, change a copy.deepcopy of the network."
            )

    def unshare(self, names: Iterable[str] | None = None) -> None:
        """Give these, or all, a memory of their own."""
        for name in self.shared() if names is None else names:
            self.parameters[name].data = self.parameters[name].data.clone()


def buffers_changed_by(run: Callable[[], Any], module: nn.Module) -> list[str]:
    """Those that it writes or replaces, even with the same values."""

    def marks() -> dict[str, Any]:
        buffers = module.named_buffers(remove_duplicate=False)
        return {name: (b._version, memory_of(b), checksum(b)) for name, b in buffers}

    before = marks()
    run()
    return [name for name, mark in marks().items() if name in before and mark != before[name]]


def dense_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.layout == torch.strided:
        return [tensor.detach()]
    sparse = tensor.detach().to_sparse().coalesce()
    return [sparse.indices(), sparse.values()]


def checksum(tensor: Tensor) -> list[int]:
    """A sum of the bits shows any small edit, and a sample of them any that moves them all."""
    numbers = []
    with torch._C._DisableFuncTorch():
        for part in [] if tensor.is_meta else dense_parts(tensor):
            bits = part.reshape(-1).view(_INTEGERS.get(part.element_size(), torch.int64))
            sample = bits[:: 1 + len(bits) // SAMPLED_NUMBERS]
            numbers += [*part.shape, int(bits.sum(dtype=bits.dtype)), *sample.tolist()]
    return numbers
