"""A function of one draw, as operations on all the draws that `torch.export` can follow.

Export cannot follow `vmap` or `jvp` over a number of rows that it does not know. So they are traced
on real tensors, for two numbers of rows. Whatever size differs between the two follows the rows.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map

# From a draw's own tensors, those that all draws share, and the parts of some rows, to results.
OneDraw = Callable[[list[Tensor], list[Tensor], list[Tensor]], Sequence[Tensor]]

TRACED_ROWS = 2, 3
aten = torch.ops.aten
# Plain forms of what `jvp` does for itself, which `vmap` or ONNX lacks.
_PLAIN: Any = {
    aten._efficientzerotensor.default: torch.zeros,
    aten._new_zeros_with_same_feature_meta.default: lambda _, like, **__: torch.zeros_like(like),
    aten.copy.default: lambda like, values, *_: values.to(like).expand_as(like).clone(),
}


def for_all_draws(
    function: OneDraw, drawn: Sequence[Tensor], shared: Sequence[Tensor], x: Sequence[Tensor]
) -> list[Tensor] | None:
    """None if the sizes in `function` depend on anything but the number of rows."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    if not all(has_static_value(size) for part in x for size in part.shape[1:]):
        return None
    graphs = []
    for rows in TRACED_ROWS:
        makers = [_zeros(t, t.shape) for t in drawn], [_zeros(t, t.shape) for t in shared]
        own_rows = [_zeros(part, (rows, *part.shape[1:])) for part in x]
        with ThreadPoolExecutor(1) as pool:  # Export watches only its own thread.
            try:
                graphs.append(pool.submit(_traced, function, *makers, own_rows).result())
            except RuntimeError:  # A real fault raises again when the draws are run one by one.
                return None
    fewer, more = graphs
    if [node.target for node in fewer.graph.nodes] != [node.target for node in more.graph.nodes]:
        return None
    return _run(fewer, more, [*drawn, *shared, *x], x[0].shape[0])


def _zeros(like: Tensor, shape: Sequence[int]) -> Callable[[], Tensor]:
    return partial(torch.zeros, [*map(int, shape)], dtype=like.dtype, device=like.device)


def _traced(function: OneDraw, *makers: list[Callable[[], Tensor]]) -> fx.GraphModule:
    """One draw is traced first, since `vmap` takes plain operations from any code."""
    drawn, shared, x = ([make() for make in each] for each in makers)
    first = [tensor[0] for tensor in drawn]
    with sdpa_kernel(SDPBackend.MATH):  # `vmap` would repeat a fused kernel for each draw.
        one = _graph(function, first, shared, x)
    if any(map(_has_unknown_size, one.graph.nodes)):
        raise RuntimeError("a size depends on the values")
    pure = _without_views(_graph(torch.func.functionalize(one), first, shared, x))
    return _without_views(_graph(torch.vmap(pure, in_dims=(0, None, None)), drawn, shared, x))


def _graph(function: OneDraw, *tensors: list[Tensor]) -> fx.GraphModule:
    from torch.fx.experimental.proxy_tensor import make_fx

    traced = make_fx(lambda drawn, shared, x: function(drawn, shared, x), _PLAIN)(*tensors)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    return traced


def _without_views(traced: fx.GraphModule) -> fx.GraphModule:
    """A view needs certain strides, which other draws, rows or runtimes may not give."""
    for node in traced.graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    traced.recompile()
    return traced


def _has_unknown_size(node: fx.Node) -> bool:
    if node.target is aten.index.Tensor:
        return any(n.meta["val"].dtype == torch.bool for n in node.all_input_nodes[1:])
    return torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())


def _run(fewer: Any, more: Any, inputs: Sequence[Tensor], rows: int) -> list[Tensor]:
    values: dict[fx.Node, Any] = {}
    given = iter(inputs)

    def argument(own: Any, other: Any) -> Any:
        if isinstance(own, fx.Node):
            return values[own]
        if isinstance(own, int) and own != other:
            return own + (other - own) * (rows - TRACED_ROWS[0])
        return own

    for node, twin in zip(fewer.graph.nodes, more.graph.nodes, strict=True):
        args, kwargs = tree_map(argument, (node.args, node.kwargs), (twin.args, twin.kwargs))
        if node.op == "placeholder":
            values[node] = next(given)
        elif node.op == "get_attr":
            values[node] = attrgetter(node.target)(fewer)
        elif node.op == "call_function":
            values[node] = node.target(*args, **kwargs)
    return tree_leaves(args)  # Those of the last node, which is the output.
