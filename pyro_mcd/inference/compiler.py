"""Tracing a step to a graph of tensor operations, and compiling that graph.

Every private torch API that compilation needs is used in this file only.
"""

import functools
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyro_mcd.notices import notify

Step = Callable[..., Tensor]

_KEPT_STEPS = 32
_compiled: OrderedDict[Hashable, Step] = OrderedDict()


def trace(step: Step, inputs: Sequence[Tensor]) -> torch.fx.GraphModule:
    """Record one whole step: Pyro's handlers, the backward pass and Adam.

    Python runs only here, so what varies between steps or fits has to be a tensor.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    # Tracing takes a real step, so it gets copies.
    graph = make_fx(lambda *tensors: step(*tensors))(*(tensor.clone() for tensor in inputs))
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.args[0])
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


def compile_graph(graph: torch.fx.GraphModule, inputs: Sequence[Tensor]) -> Step:
    """Fuse a traced step into kernels, or return the result of doing so before."""
    key = _fingerprint(graph, inputs)
    if key not in _compiled:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Inductor warns about torch's own internals.
            from torch import _inductor

            _compiled[key] = _inductor.compile(graph, list(inputs), options=_OPTIONS)
        if len(_compiled) > _KEPT_STEPS:
            _compiled.popitem(last=False)
    _compiled.move_to_end(key)
    return _compiled[key]


_OPTIONS: dict[str, Any] = {"size_asserts": False, "compile_threads": 1}


@functools.cache
def has_compiler() -> bool:
    """Whether inductor can find a C++ compiler. The cache makes it say so only once."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except Exception:
        notify("No C++ compiler was found, so training runs eagerly. Install g++ to speed it up.")
        return False
    return True


def _fingerprint(graph: torch.fx.GraphModule, inputs: Sequence[Tensor]) -> Hashable:
    constants = [getattr(graph, str(node.target)) for node in graph.graph.find_nodes(op="get_attr")]
    return (
        graph.code,
        tuple((t.shape, t.stride(), t.dtype, t.device) for t in inputs),
        tuple(tuple(constant.flatten().tolist()) for constant in constants),
        torch.get_num_threads(),
    )
