"""The state of a network's layers: modes, running statistics, padding and starting weights."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from pyro_mcd._utils.devices import without_cudnn
from pyro_mcd.models.frozen import sharing

M = TypeVar("M", bound=nn.Module)

# Two samples of one distribution fail a Kolmogorov–Smirnov test at this level once in 10,000.
SAME_DISTRIBUTION = 1e-4
COMPARED_WEIGHTS = 10_000


def frozen_normalisers(net: nn.Module) -> list[nn.Module]:
    """The layers whose running statistics training must leave alone."""
    return [
        layer
        for layer in net.modules()
        if isinstance(layer, _NormBase)
        and not (layer.weight.requires_grad if layer.affine else layer.training)
    ]


@contextmanager
def _in_mode(training: bool, layers: Iterable[nn.Module]) -> Iterator[None]:
    """Afterwards each has its own mode back."""
    changed = [layer for layer in layers if layer.training != training]
    try:
        for layer in changed:
            layer.training = training
        yield
    finally:
        for layer in changed:
            layer.training = not training


def evaluating(model: nn.Module) -> AbstractContextManager[None]:
    return _in_mode(False, model.modules())


def with_fixed_statistics(model: nn.Module) -> Any:
    """A context in which normalisation layers neither learn from a batch nor mix its rows."""
    return _in_mode(False, (m for m in model.modules() if isinstance(m, _NormBase)))


def differentiable(model: nn.Module) -> AbstractContextManager[Any]:
    """For gradients in evaluation mode, in which cuDNN's recurrent layers have no backward pass."""
    recurrent = any(isinstance(layer, nn.RNNBase) for layer in model.modules())
    return without_cudnn() if recurrent else nullcontext()


def dropping(net: nn.Module) -> AbstractContextManager[None]:
    """Training mode for all but normalisation layers, which is what turns dropout on."""
    return _in_mode(True, (m for m in net.modules() if not isinstance(m, _NormBase)))


@contextmanager
def tolerating_one_row(net: nn.Module) -> Iterator[None]:
    """Batch normalisation uses its running statistics where one value has none of its own."""

    def before(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        layer.training = inputs[0].numel() > inputs[0].shape[1]

    layers = [layer for layer in net.modules() if isinstance(layer, _BatchNorm) and layer.training]
    hooks = [layer.register_forward_pre_hook(before) for layer in layers]
    try:
        yield
    finally:
        for layer, hook in zip(layers, hooks, strict=True):
            layer.training = True
            hook.remove()


def derived_tensors(net: nn.Module) -> list[tuple[nn.Module, str]]:
    """Attributes that a hook works out before each call, as `weight_norm` does the weight."""
    hooked = (layer for layer in net.modules() if layer._forward_pre_hooks)
    return [(m, name) for m in hooked for name, t in vars(m).items() if isinstance(t, Tensor)]


def copied(net: M, shared: Iterable[Tensor] = ()) -> M:
    """`deepcopy` alone refuses a tensor that has been computed from parameters."""
    tensors = (t for m in net.modules() for t in vars(m).values() if isinstance(t, Tensor))
    memo = {id(t): t.detach().clone() for t in tensors if not t.is_leaf}
    return copy.deepcopy(net, memo | {id(t): t for t in shared})


def first_difference(own: Mapping[str, Any], other: Mapping[str, Any], *whose: str) -> str | None:
    """Between two descriptions of a network's tensors by name, in words."""
    for name in {**own, **other}:
        if (first := own.get(name, "absent")) != (second := other.get(name, "absent")):
            return f"{name!r} is {first} in {whose[0]} and {second} in {whose[1]}"
    return None


def fixed_numbers(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Numbers of each one's shape that are the same on every machine.

    A matrix gets the size that passes a signal on. Any other may be a scale, so it is positive.
    """
    generator = torch.Generator().manual_seed(0)
    for like in tensors:
        uniform = torch.rand(like.shape, generator=generator, dtype=torch.float32, device="cpu")
        inputs = max(1, like.shape[1:].numel())
        numbers = (2 * uniform - 1) * (6 / inputs) ** 0.5 if like.dim() > 1 else 0.1 + uniform / 2
        yield numbers.to(like)


def shake(weights: Sequence[Tensor]) -> None:
    """Move them about as far as training might."""
    for weight, numbers in zip(weights, fixed_numbers(weights), strict=True):
        weight.data.add_(numbers, alpha=0.3)


def prepare_embeddings(net: nn.Module, random: Sequence[Tensor]) -> None:
    """The padding token's vector stays as it is. No data reaches it, so it would be prior noise."""
    for layer in net.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            layer.sparse = False  # Adam here takes one dense gradient.
        if not isinstance(layer, nn.Embedding) or layer.padding_idx is None:
            continue
        if any(layer.weight is weight for weight in random):
            release_padding(layer)  # It may have been prepared before.
            vector = layer.weight[layer.padding_idx].detach().clone()
            layer.register_buffer("padding_vector", vector)
            layer.register_forward_hook(_restore_padding, with_kwargs=True)


def release_padding(layer: nn.Module) -> None:
    """Undo `prepare_embeddings`, leaving the fixed vector in the layer's weight."""
    if isinstance(layer, nn.Embedding) and "padding_vector" in layer._buffers:
        layer.weight.data[layer.padding_idx] = layer.get_buffer("padding_vector")
        del layer.padding_vector
        for key in [k for k, hook in layer._forward_hooks.items() if hook is _restore_padding]:
            del layer._forward_hooks[key], layer._forward_hooks_with_kwargs[key]


def _restore_padding(layer: Any, args: Any, kwargs: Any, output: Tensor) -> Tensor:
    tokens = args[0] if args else next(iter(kwargs.values()))
    if tokens.shape != output.shape[:-1]:  # A subclass that makes its own tokens.
        return output
    return torch.where((tokens == layer.padding_idx).unsqueeze(-1), layer.padding_vector, output)


def reinitialised(net: nn.Module) -> tuple[nn.Module, bool]:
    """A copy with new starting weights, and whether any layer kept its own instead.

    A layer keeps them unless they look like its default initialisation, so that training which
    the network has had is not thrown away.
    """
    from scipy.stats import ks_2samp

    net, kept = sharing(net).cpu(), False
    for layer in net.modules():
        own = list(layer.parameters(recurse=False))
        reset = getattr(layer, "reset_parameters", None)
        if not (reset and own and all(parameter.requires_grad for parameter in layer.parameters())):
            continue
        before = [parameter.detach().clone() for parameter in own]
        reset()
        samples = (
            [tensor.detach().flatten()[:COMPARED_WEIGHTS] for tensor in pair]
            for pair in zip(before, own, strict=True)
        )
        # SciPy warns when it falls back to its asymptotic p-value, which serves as well.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            chances = [ks_2samp(*pair).pvalue for pair in samples if len(pair[0]) > 1]
        if any(chance < SAME_DISTRIBUTION for chance in chances):
            kept = True
            for parameter, value in zip(own, before, strict=True):
                parameter.data.copy_(value)
    return net, kept
