"""Finding the weights for which per-example noise is valid. All others share one draw."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from pyro_mcd._utils.global_state import seeded
from pyro_mcd._utils.plain import Tensors
from pyro_mcd.family.noise import EvenNoise
from pyro_mcd.guides.family import Family
from pyro_mcd.guides.row_family import DEFAULT_SCALE
from pyro_mcd.guides.uses import CONVOLUTIONS, UseRecorder, WeightUse, layer_rows
from pyro_mcd.inference.per_example import LayerUse, as_row_mixture
from pyro_mcd.models.base import Model, Values
from pyro_mcd.models.batch import Batch, count_examples, take
from pyro_mcd.models.bnn import BNN
from pyro_mcd.models.inner_gradients import takes_gradients
from pyro_mcd.models.layers import with_fixed_statistics
from pyro_mcd.models.probe import REFUSALS

_FUNCTIONS = {"linear", "embedding", *CONVOLUTIONS}
_WEIGHT, _BIAS = 1, 2  # Their places among a layer's tensors.
_FEWER = 2
# From this many multiplications for each example, a layer gains more from the time that a shared
# draw saves than from a quieter gradient. benchmarks/shared_draw.py measures that.
SHARED_DRAW_MULTIPLICATIONS = 2**16

# Whether examples get their own draws wherever that is valid, or nowhere, or wherever it pays.
PerExample = bool | Literal["auto"]

# Given the weights and some rows' places, it runs the network.
Trial = Callable[[list[Tensor], list[int]], Any]


def per_example_uses(
    model: Model, guide: Any, x: Batch, asked: PerExample = "auto"
) -> dict[str, LayerUse]:
    if not (asked and isinstance(model, BNN)):
        return {}

    def run(weights: list[Tensor], rows: list[int]) -> Tensor:
        return model.outputs(weights, take(x, [row % count_examples(x) for row in rows]))

    saved = [buffer.clone() for buffer in model.buffers()]
    found = uses_in_trial(
        model.net, guide.families(), model.initial_weights(), run, False, asked=asked
    )
    for buffer, value in zip(model.buffers(), saved, strict=True):
        buffer.copy_(value)
    return found


def uses_in_trial(
    net: nn.Module,
    families: Mapping[str, Family],
    weights: Values,
    run: Trial,
    differentiated: bool,
    rows: int = _FEWER + 1,
    asked: PerExample = "auto",
) -> dict[str, LayerUse]:
    """The sites that are read only by one kind of layer, along a known axis of examples.

    A shape alone cannot show that an axis is the batch. It must follow two batch sizes, and the
    gradient of some examples' outputs must stay within those examples' places on it.
    """
    named = dict(zip(families, weights, strict=True))
    picked = EvenNoise().uniform([rows], torch.empty(0)) < 0.5  # About half, in no pattern.
    try:
        with torch.enable_grad(), with_fixed_statistics(net):
            (fewer, first), (more, outputs) = (_trace(named, run, n) for n in (_FEWER, rows))
            # An output that has no rows belongs to every example.
            followed = [
                many[picked] if few.shape[:1] + many.shape[:1] == (_FEWER, rows) else many
                for few, many in zip(first, outputs, strict=True)
            ]
            uses = [use for site in more.values() for use in site if use.function in _FUNCTIONS]
            gradients = _gradients(torch.cat([part.flatten() for part in followed]), uses)
    except REFUSALS:  # It cannot take some rows alone. A real fault raises again in training.
        return {}
    reach, found = dict(zip(map(id, uses), gradients, strict=True)), {}
    differentiated = differentiated or takes_gradients(net)
    for name, family in families.items():
        if len(fewer[name]) == len(more[name]):
            pairs = zip(fewer[name], more[name], strict=True)
            axes = {_example_axis(few, many, reach.get(id(many)), picked) for few, many in pairs}
            axis = axes.pop() if len(axes) == 1 else None
            if axis is not None and (use := _layer_use(family, more[name], axis, differentiated)):
                found[name] = use
    if asked != "auto":
        return found
    dear = [n for n in found if _is_dear(families[n], found[n], more[n], rows)]
    # A bias goes with its layer's weight.
    shared = {id(use.output) for name in dear for use in more[name]}
    return {name: use for name, use in found.items() if id(more[name][0].output) not in shared}


def _is_dear(family: Family, use: LayerUse, calls: Sequence[WeightUse], rows: int) -> bool:
    """Whether it is a large weight that takes two products for each example, and one if shared."""
    first, q = calls[0], as_row_mixture(family())
    if use.own or first.function == "embedding" or first.position != _WEIGHT or q is None:
        return False
    if q.drops or (use.once and not q.scale.dim()):
        return False
    multiplications = sum(call.output.numel() for call in calls) * math.prod(first.shape[1:]) / rows
    return multiplications >= SHARED_DRAW_MULTIPLICATIONS


def _trace(
    weights: Tensors, run: Trial, size: int
) -> tuple[dict[str, list[WeightUse]], list[Tensor]]:
    leaves = [weight.detach().requires_grad_() for weight in weights.values()]
    with UseRecorder() as recorder:
        for name, leaf in zip(weights, leaves, strict=True):
            recorder.watch(name, leaf)
        outputs = tree_leaves(run(leaves, list(range(size))))
    return recorder.uses, [t for t in outputs if isinstance(t, Tensor) and t.requires_grad]


def _gradients(output: Tensor, uses: Sequence[WeightUse]) -> list[Tensor | None]:
    tensors = [use.output for use in uses if use.output.requires_grad]
    if not tensors:
        return [None] * len(uses)
    # Unequal weights, since a plain sum of normalised outputs is constant.
    weights = torch.arange(output.numel(), device=output.device).cos().to(output).view(output.shape)
    gradients = iter(torch.autograd.grad((output * weights).sum(), tensors, allow_unused=True))
    return [next(gradients) if use.output.requires_grad else None for use in uses]


def _example_axis(
    fewer: WeightUse, more: WeightUse, gradient: Tensor | None, picked: Tensor
) -> int | None:
    if gradient is None or len(fewer.input_shape) != len(more.input_shape):
        return None
    sizes = list(zip(fewer.input_shape, more.input_shape, strict=True))
    if sizes.count((_FEWER, len(picked))) != 1:
        return None
    axis = sizes.index((_FEWER, len(picked)))
    if gradient.is_meta:
        return axis
    touched = (gradient != 0).movedim(axis, 0).reshape(len(picked), -1).any(1).cpu()
    return None if touched[~picked].any() else axis


def _layer_use(
    family: Family, uses: Sequence[WeightUse], axis: int, differentiated: bool
) -> LayerUse | None:
    first, role = uses[0], _WEIGHT if family.site.start.dim() > 1 else _BIAS
    if any((use.function, use.position) != (first.function, role) for use in uses):
        return None
    looks_up = first.function == "embedding"
    once = len(uses) == 1 and (looks_up or len(first.input_shape) == 2)
    # Noise that is drawn on a layer's outputs has the wrong gradient in its inputs.
    on_outputs = once and (looks_up or not differentiated)
    if family.per_example is not None and (first.function, role) == ("linear", _WEIGHT):
        return _own_use(family, first) if on_outputs and not axis else None
    q = as_row_mixture(family())
    if q is None or (q.drops and (q.drop_rate.dim() or (q.row_dims, q.groups) != layer_rows(uses))):
        return None
    if q.scale.dim() and q.scale.shape != q.loc.shape:
        return None
    is_fixed = not (q.scale.dim() or q.scale.requires_grad)
    narrow = is_fixed and (q.scale.is_meta or bool(q.scale <= DEFAULT_SCALE))
    if not once and (looks_up or (narrow and not q.drops)):
        return None
    return LayerUse(first.function, axis, on_outputs, narrow)


def _own_use(family: Any, use: WeightUse) -> LayerUse:
    with torch.no_grad(), seeded(0, use.output.device):
        shape = family.per_example(use.output.new_ones(use.input_shape)).shape
    if shape != use.output.shape:
        raise ValueError(
            f"per_example for site {family.site.name!r} gives the shape {tuple(shape)}, but "
            f"x @ w.T has {tuple(use.output.shape)}"
        )
    return LayerUse("linear", 0, once=True, narrow=False, own=family.per_example)
