"""Tracing a step to a graph of tensor operations, and compiling that graph.

Every private torch API that inductor needs is used in this file only.
"""

import atexit
import copy
import functools
import os
import shlex
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pyro_mcd._utils.notices import notify
from pyro_mcd.inference.engine.code_cache import is_private, private_cache
from pyro_mcd.inference.engine.reuse import reused

Function = Callable[..., Tensor]

# Torch reports a step that it cannot trace or compile by these; inductor's are RuntimeErrors.
FAILURES = RuntimeError, AssertionError, OSError


def trace(step: Function, inputs: Sequence[Tensor], signature: Hashable | None) -> GraphModule:
    """The graph of a step. Steps with one `signature` and the same inputs' shapes share it."""
    return reused("traced", signature, inputs, lambda: _trace(step, inputs))


def _trace(step: Function, inputs: Sequence[Tensor]) -> GraphModule:
    """Record one whole step: Pyro's handlers, the backward pass and Adam.

    Python runs only here, so what varies between steps or fits has to be a tensor.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    # Tracing takes a real step, so it gets copies.
    graph = make_fx(lambda *tensors: step(*tensors))(*(tensor.clone() for tensor in inputs))
    if shaped := [node.target for node in graph.graph.nodes if _is_shaped_by_values(node)]:
        raise RuntimeError(f"the shape of the result of {shaped[0]} depends on a tensor's values")
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.args[0])
    graph.graph.eliminate_dead_code()
    for node in graph.graph.nodes:
        node.meta.clear()  # Tracing's stand-in tensors clash with inductor's own.
    graph.recompile()
    return graph


def _is_shaped_by_values(node: Node) -> bool:
    if node.target is torch.ops.aten.index.Tensor:
        indices: Any = node.args[1]
        return any(i is not None and i.meta["val"].dtype == torch.bool for i in indices)
    return torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())


def compile_graph(graph: GraphModule, inputs: Sequence[Tensor]) -> Function:
    """Fuse a traced step into kernels, or return the result of doing so before."""
    constants = (getattr(graph, str(node.target)) for node in graph.graph.find_nodes(op="get_attr"))
    key = graph.code, tuple(tuple(constant.flatten().tolist()) for constant in constants)
    return reused("compiled", key, inputs, lambda: _compile(copy.deepcopy(graph), inputs))


def _compile(graph: GraphModule, inputs: Sequence[Tensor]) -> Function:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Inductor warns about torch's own internals.
        from torch import _inductor

        # A C++ wrapper puts all kernels in one file, which halves the time to compile them.
        options = {"size_asserts": False, "compile_threads": 1, "cpp_wrapper": inputs[0].is_cpu}
        options["fallback_random"] = True  # A network's own noise is then the eager step's.
        options |= _private_folders() | _chosen_compiler()
        compiled: Any = _inductor.compile(graph, list(inputs), options=options)
    return compiled


def _private_folders() -> dict[str, bool]:
    """Move inductor's cache if others can write to it. Gives the options that this takes."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    if not is_private(Path(cache_dir())):
        try:
            folder = private_cache() / "inductor"
            folder.mkdir(0o700, exist_ok=True)
        except OSError:
            folder = Path(tempfile.mkdtemp())
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
        # It stays set, since a GPU's kernels are loaded when they first run.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    # Inductor keeps compiled headers in its default folder, wherever the rest is.
    headers = Path(default_cache_dir())
    headers.mkdir(0o700, exist_ok=True)
    return {} if is_private(headers) else {"cpp_cache_precompile_headers": False}


def _chosen_compiler() -> dict[str, Any]:
    """Inductor takes `CXX` for the name of a program, though it may have flags or a wrapper."""
    programs = [*filter(shutil.which, shlex.split(os.environ.get("CXX", "")))]
    return {"cpp.cxx": (programs[-1],)} if programs else {}


@functools.cache
def has_compiler() -> bool:
    """Whether inductor can find a C++ compiler. The cache makes it say so only once."""
    from torch._inductor import config
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        with config.patch(_chosen_compiler()):
            get_cpp_compiler()
    except (RuntimeError, OSError):
        needed = "Visual Studio's cl on the PATH" if sys.platform == "win32" else "g++ or clang"
        notify(f"No C++ compiler was found, so training is slower. It needs {needed}.")
        return False
    return True
