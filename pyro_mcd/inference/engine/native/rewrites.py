"""Torch's operations in terms of the few that have a kernel. Each takes torch's own arguments."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, where

Axes = list[int] | int | None
Indices = Sequence[Tensor | None]
_ROOT_HALF, _ROOT_TWO_OVER_PI, _GELU_CUBIC = 0.5**0.5, (2 / math.pi) ** 0.5, 0.044715


class UnsupportedError(Exception):
    """The step makes an operation that has no kernel."""


def require(holds: object, what: str) -> None:
    if not holds:
        raise UnsupportedError(what)


# Elementwise


def _power(base: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, Tensor) or exponent not in (1, 2, 3, 0.5, -0.5, -1, -2):
        return NotImplemented
    if exponent < 0:
        return _power(base, -exponent).reciprocal()
    if exponent in (0.5, 1):
        return base.clone() if exponent == 1 else base.sqrt()
    return base * base if exponent == 2 else base * base * base


def _clamp(a: Tensor, low: Any = None, high: Any = None) -> Tensor:
    a = a if low is None else a.maximum(torch.as_tensor(low))
    return a if high is None else a.minimum(torch.as_tensor(high))


def _remainder(a: Tensor, b: Any) -> Tensor:
    rest = a.fmod(b)
    return where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _of_integers(function: Callable[..., Tensor], *args: Any) -> Tensor:
    require(not torch.result_type(*args).is_floating_point, "this operation on real numbers")
    return function(*args)


def _of_booleans(function: Callable[..., Tensor], *args: Any) -> Tensor:
    require(torch.result_type(args[0], args[-1]) == torch.bool, "the bits of integers")
    return function(*map(torch.as_tensor, args))


def _nan_to_num(a: Tensor, nan: Any = None, high: Any = None, low: Any = None) -> Tensor:
    largest = torch.finfo(torch.float32).max
    b = where(a == math.inf, largest if high is None else high, a)
    return where(a != a, nan or 0.0, where(a == -math.inf, -largest if low is None else low, b))


def _times_log(log: Callable[[Tensor], Tensor], a: Any, b: Any) -> Tensor:
    a, b = torch.as_tensor(a), torch.as_tensor(b)
    return where((a == 0) & (b == b), 0.0, a * log(b))


def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return a.maximum(b) + where(a == b, 0.0, -(a - b).abs()).exp().log1p()


# Activations and losses


def _softplus(a: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return where(beta * a > threshold, a, (beta * a).clamp_max(threshold).exp().log1p() / beta)


def _softplus_backward(gradient: Tensor, a: Tensor, beta: float, threshold: float) -> Tensor:
    return where(beta * a > threshold, gradient, gradient * (beta * a).sigmoid())


def _log_sigmoid(a: Tensor) -> Tensor:
    return a.clamp_max(0) - (-a.abs()).exp().log1p()


def _gelu_gate(a: Tensor, approximate: str) -> Tensor:
    """Φ(a), or its approximation, stretched to run from −1 to 1."""
    if approximate == "none":
        return (a * _ROOT_HALF).erf()
    return (_ROOT_TWO_OVER_PI * a.addcmul(a * a, a, value=_GELU_CUBIC)).tanh()


def _gelu(a: Tensor, approximate: str = "none") -> Tensor:
    return (half := 0.5 * a).addcmul(half, _gelu_gate(a, approximate))


def _gelu_backward(gradient: Tensor, a: Tensor, approximate: str = "none") -> Tensor:
    gate = _gelu_gate(a, approximate)
    if approximate == "none":
        slope = (-0.5 * (a * a)).exp()
    else:
        slope = (1 - gate * gate) * (1 + 3 * _GELU_CUBIC * (a * a))
    return (half := 0.5 * gradient).addcmul(half, gate.addcmul(a, slope, value=_ROOT_TWO_OVER_PI))


def _elu(a: Tensor, alpha: float = 1, scale: float = 1, rate: float = 1) -> Tensor:
    return scale * where(a > 0, a, alpha * (rate * a).clamp_max(0).expm1())


def _elu_backward(
    gradient: Tensor, alpha: float, scale: float, rate: float, is_result: bool, a: Tensor
) -> Tensor:
    below = a + alpha * scale if is_result else alpha * scale * (rate * a).clamp_max(0).exp()
    return gradient * where(a <= 0, rate * below, scale)


def _cross_entropy(
    logits: Tensor, y: Tensor, weight: Any = None, positive: Any = None, reduction: int = 1
) -> Tensor:
    require(weight is None and positive is None and not reduction, "a weighted or summed loss")
    return (1 - y) * logits - _log_sigmoid(logits)


# Reductions


def _mean(a: Tensor, axes: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    total = a.sum(axes, keepdim, dtype=dtype)
    return total / (a.numel() / total.numel())


def _variance(a: Tensor, axes: Axes = None, correction: Any = 1, keepdim: bool = False) -> Tensor:
    total = (a - a.mean(axes, True)).square().sum(axes, keepdim)
    return total / max(0, a.numel() / total.numel() - (1 if correction is None else correction))


def _norm(a: Tensor, order: Any = 2, axes: Axes = None, keepdim: bool = False, **_: Any) -> Tensor:
    require(order in (1, 2), "this norm")
    return a.abs().sum(axes, keepdim) if order == 1 else (a * a).sum(axes, keepdim).sqrt()


def _any(a: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    require(axes != [], "a reduction over no axis")
    return (a != 0).sum(axes, keepdim) > 0


def _cumsum(a: Tensor, axis: int, **_: Any) -> Tensor:
    require(a.is_floating_point() and (size := a.shape[axis]) <= 64, "a long running total")
    earlier = torch.ones(size, size, dtype=torch.bool).tril()
    return where(earlier, a.movedim(axis, -1)[..., None, :], 0.0).sum(-1).movedim(-1, axis)


def _logsumexp(a: Tensor, axes: list[int], keepdim: bool = False) -> Tensor:
    top = a.amax(axes, keepdim=True)
    top = where(top.abs() == math.inf, 0.0, top)
    total = (a - top).exp().sum(axes, keepdim=True).log() + top
    return total if keepdim else total.squeeze(tuple(axes))


def _softmax(a: Tensor, axis: int, _: bool) -> Tensor:
    return (powers := (a - a.amax(axis, True)).exp()) / powers.sum(axis, True)


def _log_softmax(a: Tensor, axis: int, _: bool) -> Tensor:
    return (shifted := a - a.amax(axis, True)) - shifted.exp().sum(axis, True).log()


# Normalisation


def _standardised(a: Tensor, axes: list[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """With the mean that was taken away, and the factor that was applied."""
    centred = a - (mean := a.mean(axes, True))
    factor = (centred.square().mean(axes, True) + epsilon).rsqrt()
    return centred * factor, mean, factor


def _standardised_backward(gradient: Tensor, z: Tensor, factor: Tensor, axes: list[int]) -> Tensor:
    along_z = (gradient * z).mean(axes, True)
    return (gradient - gradient.mean(axes, True)).addcmul(z, along_z, value=-1) * factor


def _affine(a: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    if weight is None:
        return a if bias is None else a + bias
    return a * weight if bias is None else bias.addcmul(a, weight)


def _layer_norm(a: Tensor, shape: Sequence[int], weight: Any, bias: Any, epsilon: float) -> Any:
    z, mean, factor = _standardised(a, [*range(-len(shape), 0)], epsilon)
    return _affine(z, weight, bias), mean, factor


def _layer_norm_backward(
    gradient: Tensor, a: Tensor, shape: Any, mean: Tensor, factor: Tensor, weight: Any, *_: Any
) -> Any:
    z, axes = (a - mean) * factor, [*range(-len(shape), 0)]
    summed = (term.reshape(-1, *shape).sum(0) for term in (gradient * z, gradient))
    return _standardised_backward(_affine(gradient, weight), z, factor, axes), *summed


def _batch_norm(a: Tensor, weight: Any, bias: Any, means: Any, variances: Any, *rest: Any) -> Any:
    training, momentum, epsilon = rest
    require(a.dim() == 2, "channels with positions")
    if not training:
        return _affine((a - means) * (variances + epsilon).rsqrt(), weight, bias), None, None
    z, mean, factor = _standardised(a, [0], epsilon)
    if means is not None:
        means.lerp_(mean[0], momentum)
        variances.lerp_(a.var(0), momentum)
    return _affine(z, weight, bias), mean[0], factor[0]


def _batch_norm_backward(gradient: Tensor, a: Tensor, weight: Any, *rest: Any) -> Any:
    means, variances, mean, factor, training, epsilon, _ = rest
    if not training:
        mean, factor = means, (variances + epsilon).rsqrt()
    z, inner = (a - mean) * factor, _affine(gradient, weight)
    inner = _standardised_backward(inner, z, factor, [0]) if training else inner * factor
    return inner, (gradient * z).sum(0), gradient.sum(0)


# Picking and placing


def _spread(index: Tensor, axis: int, shape: Sequence[int]) -> Tensor:
    """A list of places on `axis`, as `gather` wants it for a tensor of this shape."""
    sizes = [*shape[: axis % len(shape)], index.numel(), *shape[axis % len(shape) + 1 :]]
    return index.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape))).expand(sizes)


def _as_one_index(a: Tensor, indices: Indices) -> tuple[Tensor, int, Tensor, list[int]]:
    """`a` with its indexed axes made one, that axis, the places on it, and the result's shape."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    first, last = min(given), max(given)
    require(len(given) == last - first + 1, "indices with a slice between them")
    require(all(index.dtype != torch.bool for index in given.values()), "a mask as an index")
    wrapped = [(where(i < 0, i + a.shape[axis], i), a.shape[axis]) for axis, i in given.items()]
    # An index beyond its own axis must not land in the next row, so it gets a place of −1.
    places, _ = reduce(lambda outer, inner: (_nested(outer[0], *inner), 0), wrapped)
    shape = [*a.shape[:first], *places.shape, *a.shape[last + 1 :]]
    return a.flatten(first, last), first, places, shape


def _nested(outer: Tensor, inner: Tensor, size: int) -> Tensor:
    return where((inner >= 0) & (inner < size), outer * size + inner, -1)


def _index(a: Tensor, indices: Indices) -> Tensor:
    flat, axis, places, shape = _as_one_index(a, indices)
    return flat.index_select(axis, places.flatten()).view(shape)


def _index_put(a: Tensor, indices: Indices, b: Tensor, accumulate: bool = False, *_: Any) -> Tensor:
    require(accumulate, "an assignment by index")
    flat, axis, places, shape = _as_one_index(a, indices)
    spread = _spread(places, axis, flat.shape)
    return flat.scatter_add(axis, spread, b.expand(shape).reshape(spread.shape)).view(a.shape)


def _embedding_backward(
    gradient: Tensor, tokens: Tensor, count: int, padding: int, by_frequency: bool
) -> Tensor:
    require(not by_frequency, "gradients scaled by frequency")
    rows = where(tokens[..., None] == padding, 0.0, gradient).reshape(tokens.numel(), -1)
    return rows.new_zeros(count, rows.shape[1]).index_add(0, tokens.flatten(), rows)


def _flip(a: Tensor, axes: Sequence[int]) -> Tensor:
    require(len(axes) == 1, "a flip of several axes")
    return a.index_select(axes[0], torch.arange(a.shape[axes[0]]).flip(0))


def _placed(view: Callable[..., Tensor], gradient: Tensor, shape: Any, *place: int) -> Tensor:
    """The backward pass of a view of part of a tensor."""
    whole = gradient.new_zeros(shape)
    view(whole, *place).copy_(gradient)
    return whole


def _triangle(name: str, a: Tensor, diagonal: int = 0) -> Tensor:
    return a.masked_fill(~getattr(torch.ones(a.shape[-2:], dtype=torch.bool), name)(diagonal), 0)


def _addmm(bias: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    require(not factors, "a scaled product")
    return NotImplemented if bias.dim() == 1 else a.mm(b) + bias


def _only_whole(reduction: Callable[[Tensor], Tensor], a: Tensor, *axis: Any) -> Tensor:
    require(not axis, "the place of an extreme")
    return reduction(a)


# One that returns `NotImplemented` leaves the operation to its own kernel.
REWRITES: dict[str, Callable[..., Any]] = {
    "pow": _power,
    "reciprocal": lambda a: torch.ones(()) / a,
    "rsqrt": lambda a: a.sqrt().reciprocal(),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda a, high: _clamp(a, None, high),
    "remainder": _remainder,
    "floor_divide": partial(_of_integers, lambda a, b: (a - a.remainder(b)) / b),
    **dict.fromkeys(["sgn", "sign"], lambda a: (a > 0).float() - (a < 0).float()),
    "isnan": lambda a: a != a,
    "nan_to_num": _nan_to_num,
    "masked_fill": lambda a, mask, value: where(mask, torch.as_tensor(value).to(a.dtype), a),
    "fill": lambda a, value: torch.as_tensor(value).to(a.dtype).expand(a.shape).clone(),
    "zero": torch.zeros_like,
    "logical_not": lambda a: a == 0,
    "bitwise_not": partial(_of_booleans, torch.logical_not),
    "bitwise_and": partial(_of_booleans, torch.logical_and),
    "bitwise_or": partial(_of_booleans, torch.logical_or),
    "xlogy": partial(_times_log, torch.log),
    "special_xlog1py": partial(_times_log, torch.log1p),
    "special_entr": lambda a: where(a < 0, -math.inf, -a.xlogy(a)),
    "logaddexp": _logaddexp,
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
    "log_sigmoid_forward": lambda a: (_log_sigmoid(a), None),
    "log_sigmoid_backward": lambda gradient, a, _: gradient * (-a).sigmoid(),
    "gelu": _gelu,
    "gelu_backward": _gelu_backward,
    "elu": _elu,
    "elu_backward": _elu_backward,
    "leaky_relu": lambda a, slope=0.01: where(a > 0, a, slope * a),
    "leaky_relu_backward": lambda gradient, a, slope, _: where(a > 0, gradient, slope * gradient),
    "_prelu_kernel": lambda a, slope: where(a > 0, a, slope * a),
    "_prelu_kernel_backward": lambda g, a, w: (where(a > 0, g, w * g), where(a > 0, 0.0, a * g)),
    "hardtanh": lambda a, low=-1, high=1: a.clamp(low, high),
    "hardtanh_backward": lambda g, a, low, high: where((a <= low) | (a >= high), 0.0, g),
    "binary_cross_entropy_with_logits": _cross_entropy,
    "mean": _mean,
    "var": _variance,
    "std": lambda *args, **options: _variance(*args, **options).sqrt(),
    "linalg_vector_norm": _norm,
    "any": _any,
    "all": lambda a, *args: ~_any(a == 0, *args),
    "amin": lambda a, *args: -(-a.float()).amax(*args),
    "max": partial(_only_whole, torch.amax),
    "min": partial(_only_whole, torch.amin),
    "cumsum": _cumsum,
    "logsumexp": _logsumexp,
    "_softmax": _softmax,
    "_softmax_backward_data": lambda g, out, axis, _: out * (g - (g * out).sum(axis, True)),
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": lambda g, out, axis, _: g - out.exp() * g.sum(axis, True),
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
    "index": _index,
    "index_put": _index_put,
    "index_select": lambda a, axis, index: a.gather(axis, _spread(index, axis, a.shape)),
    "index_add": lambda a, axis, index, b: a.scatter_add(axis, _spread(index, axis, a.shape), b),
    "embedding": lambda a, i, *_: a.index_select(0, i.flatten()).view(*i.shape, -1),
    "embedding_dense_backward": _embedding_backward,
    "select_backward": partial(_placed, torch.select),
    "slice_backward": partial(_placed, torch.ops.aten.slice),
    "diagonal_backward": partial(_placed, torch.diagonal),
    "stack": lambda pieces, axis=0: torch.cat([piece.unsqueeze(axis) for piece in pieces], axis),
    "flip": _flip,
    "tril": partial(_triangle, "tril"),
    "triu": partial(_triangle, "triu"),
    "addmm": _addmm,
    "baddbmm": lambda bias, a, b: a.bmm(b) + bias,
    "mv": lambda a, b: a.mm(b[None].t())[:, 0],
    "dot": lambda a, b: (a * b).sum(),
}
