"""Watching one step, and writing down the tensor operations that it makes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from pyro_mcd.inference.engine.native.formulas import FORMULAS

# Their results depend on no tensor's values.
_FACTORIES = {"arange", "full", "ones", "scalar_tensor", "zeros"}
_FACTORIES |= {"full_like", "new_full", "new_ones", "new_zeros", "ones_like", "zeros_like"}
# Beyond this, a product by a one-hot matrix costs more than Python does.
_MOST_GROUPS = 256


class UnsupportedError(Exception):
    """The step makes an operation that has no kernel."""


class Operation(NamedTuple):
    """`name` is a formula, "sum", "amax" or "product". The tensors of the first three broadcast."""

    name: str
    out: Tensor
    inputs: Sequence[Tensor]
    k: float = 1.0


class Recorder(TorchDispatchMode):
    """It sees below Pyro and autograd. A view needs no operation: its strides say it all."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or torch would import its compiler, which takes seconds.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in _REWRITES and (out := self._rewritten(name, args, kwargs)) is not None:
            return out
        out = func(*args, **kwargs)
        if not (func.is_view or name == "_unsafe_view"):
            for kind, result, inputs, k in _operations(name.removesuffix("_"), out, args, kwargs):
                plain = [tensor.detach() for tensor in inputs]
                self.operations.append(Operation(kind, result.detach(), plain, k))
        return out

    def _rewritten(self, name: str, args: Any, kwargs: Mapping[str, Any]) -> Tensor | None:
        with self:
            return _REWRITES[name](*args, **kwargs)


def _operations(name: str, out: Any, args: Any, kwargs: Mapping[str, Any]) -> list[Operation]:
    if not isinstance(out, Tensor) or out.dtype not in (torch.float32, torch.bool, torch.int64):
        raise UnsupportedError(name)
    if name in _FACTORIES:
        return [Operation("copy", out, [out.clone()])]
    if out.dtype == torch.int64:  # Integers are held as floats, and only compared.
        if name == "_to_copy" and out.abs().max() < 2**24:
            return [Operation("trunc", out, [args[0]])]
        raise UnsupportedError(name)
    if name == "clone" or (name in ("copy", "_to_copy") and out.is_floating_point()):
        return [Operation("copy", out, [args[name == "copy"]])]
    if name in ("cat", "stack"):
        pieces, axis = args[0], args[1] if args[1:] else 0
        sizes = [1 if name == "stack" else piece.shape[axis] for piece in pieces]
        places = zip(out.split(sizes, axis), pieces, strict=True)
        return [Operation("copy", place, [piece.view(place.shape)]) for place, piece in places]
    if name in ("sum", "amax"):
        source = args[0]
        axes = {axis % source.dim() for axis in (args[1] if args[1:] and source.dim() else ())}
        shape = [n if axes and axis not in axes else 1 for axis, n in enumerate(source.shape)]
        start = _tensor(0.0 if name == "sum" else -math.inf)
        return [Operation("copy", out, [start]), Operation(name, out.view(shape), [source])]
    if name == "mm":
        return [Operation("product", out, [*args, _tensor(0.0)])]
    if name == "addmm" and args[0].dim() == 1 and not kwargs:
        return [Operation("product", out, [*args[1:], args[0]])]
    if name not in FORMULAS or not set(kwargs) <= {"alpha", "value"}:
        raise UnsupportedError(name)
    k = kwargs.get("alpha", kwargs.get("value", 1))
    if name in ("add", "sub", "rsub") and args[2:]:
        *args, k = args
    return [Operation(name, out, [_tensor(arg) for arg in args], k)]


def _tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float32)


def _power(base: Any, exponent: Any) -> Tensor | None:
    if isinstance(exponent, Tensor) or exponent not in (1, 2):
        return None
    return base.view_as(base) if exponent == 1 else base * base


def _picked(source: Tensor, axis: int, index: Tensor) -> Tensor:
    if axis % source.dim() != source.dim() - 1 or index.shape != (*source.shape[:-1], 1):
        raise UnsupportedError("gather")
    return index == torch.arange(source.shape[-1])


def _one_hot(source: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """For `source[index]`, as when each row takes its group's effect: a product by this matrix."""
    (index, *others), groups = indices, len(source)
    if (
        others
        or index is None
        or index.dtype != torch.int64
        or index.dim() != 1
        or groups > _MOST_GROUPS
    ):
        raise UnsupportedError("index")
    column = index[:, None]
    picked = (column == torch.arange(groups)).bitwise_or(column == torch.arange(-groups, 0))
    return torch.where(picked, torch.ones(()), torch.zeros(()))


def _as_matrix(a: Tensor) -> Tensor:
    """Not by `reshape`, which at this level would pass for a view even where it copies."""
    return a.clone(memory_format=torch.contiguous_format).view(len(a), -1)


def _indexed(source: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return _one_hot(source, indices).mm(_as_matrix(source)).view(-1, *source.shape[1:])


def _added_at(
    source: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    *_: Any,
) -> Tensor:
    picks = _one_hot(source, indices)
    if not accumulate or values.shape != (len(picks), *source.shape[1:]):
        raise UnsupportedError("index_put")
    return source + picks.t().mm(_as_matrix(values)).view(source.shape)


def _placed(gradient: Tensor, shape: Sequence[int], view: Any, *place: int) -> Tensor:
    """The backward pass of a view of part of a tensor."""
    whole = gradient.new_zeros(shape)
    view(whole, *place).copy_(gradient)
    return whole


def _logsumexp(source: Tensor, axes: list[int], keepdim: bool = False) -> Tensor:
    top = source.amax(axes, keepdim=True)
    total = (source - top).exp().sum(axes, keepdim=True).log() + top
    return total if keepdim else total.squeeze(tuple(axes))


def _softplus(a: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(
        beta * a > threshold, a, (beta * a).clamp_max(threshold).exp().log1p() / beta
    )


def _times_log(a: Tensor, log: Tensor) -> Tensor:
    return (a * log).masked_fill(a == 0, 0)


def _cross_entropy(
    logits: Tensor, y: Tensor, weight: Any = None, positive: Any = None, reduction: int = 1
) -> Tensor | None:
    plain = weight is None and positive is None and not reduction
    return _softplus(logits) - y * logits if plain else None


def _clamp(a: Tensor, low: Any = None, high: Any = None) -> Tensor:
    a = a if low is None else a.clamp_min(low)
    return a if high is None else a.clamp_max(high)


# Operations in terms of others. One that returns None is left as it is.
_REWRITES: dict[str, Callable[..., Any]] = {
    "pow": _power,
    "clamp": _clamp,
    "reciprocal": lambda a: torch.ones(()) / a,
    "rsqrt": lambda a: a**-0.5,
    "logsumexp": _logsumexp,
    "softplus": _softplus,
    "softplus_backward": lambda gradient, a, beta, threshold: gradient * (beta * a).sigmoid(),
    "binary_cross_entropy_with_logits": _cross_entropy,
    "xlogy": lambda a, b: _times_log(a, b.log()),
    "special_xlog1py": lambda a, b: _times_log(a, b.log1p()),
    "special_entr": lambda a: -_times_log(a, a.log()),
    "linalg_vector_norm": lambda a, order=2, axes=None, keepdim=False: (
        (a * a).sum(axes, keepdim).sqrt() if order == 2 else None
    ),
    "sgn": lambda a: torch.zeros_like(a).masked_fill(a > 0, 1).masked_fill(a < 0, -1),
    "mv": lambda a, b: a.mm(b[:, None])[:, 0],
    "log_sigmoid_forward": lambda a: (-_softplus(-a), torch.zeros_like(a)),
    "log_sigmoid_backward": lambda gradient, a, _: gradient * (-a).sigmoid(),
    "index": _indexed,
    "index_put": _added_at,
    "select_backward": lambda g, shape, *place: _placed(g, shape, torch.select, *place),
    "slice_backward": lambda g, shape, *place: _placed(g, shape, torch.ops.aten.slice, *place),
    "gather": lambda a, axis, index: torch.where(_picked(a, axis, index), a, 0.0).sum(-1, True),
    "scatter_add": lambda a, axis, index, b: a + torch.where(_picked(a, axis, index), b, 0.0),
}
