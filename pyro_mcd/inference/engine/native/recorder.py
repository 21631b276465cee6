"""Watching one step, and writing down the tensor operations that it makes.

Only what tests/inference/test_operations.py holds to torch is written down. The rest is refused.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from pyro_mcd.inference.engine.native.formulas import EXACT, FORMULAS, PREDICATES
from pyro_mcd.inference.engine.native.rewrites import REWRITES, require

# The kernels hold every value as a float32, which has all the integers below this size.
EXACT_INTEGERS = 2**24
_TYPES = torch.float32, torch.bool, torch.int32, torch.int64
# A view needs no operation: its strides say it all.
_VIEWS = {"alias", "as_strided", "detach", "diagonal", "expand", "permute", "select", "slice"}
_VIEWS |= {"split", "split_with_sizes", "squeeze", "t", "transpose", "unbind", "unfold"}
_VIEWS |= {"unsafe_split", "unsqueeze", "view", "_unsafe_view", "_reshape_alias"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Operation(NamedTuple):
    """One kernel or formula. `along` has the size and stride of the axis that an index picks on."""

    name: str
    out: Tensor
    inputs: Sequence[Tensor]
    k: float = 1.0
    along: tuple[int, int] = (0, 0)


class Draw(NamedTuple):
    """A tensor that torch's generator filled, and how to draw another."""

    out: Tensor
    again: Callable[[], Tensor]


class Recorder(TorchDispatchMode):
    """It sees below Pyro and autograd. What does not depend on the `given` tensors is constant."""

    def __init__(self, given: Iterable[Tensor]) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.draws: list[Draw] = []
        self._varying = set(map(storage_of, given))
        self._made: dict[int, Tensor] = {}  # The constants that the step itself has made.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or torch would import its compiler, which takes seconds.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        whole_name, kwargs = func.overloadpacket.__name__, kwargs or {}
        name = whole_name.removesuffix("_")
        require(func.namespace == "aten" and "out" not in kwargs, whole_name)
        if name in _VIEWS and func is not torch.ops.aten.view.dtype:
            return func(*args, **kwargs)
        if name not in _KNOWN and func.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if name != whole_name:
            return self._in_place(func, name, args, kwargs)
        reads_shape_only = name.endswith("_like") or name.startswith("new_")
        varies = any(map(self._varies, _tensors(args[reads_shape_only:], *kwargs.values())))
        if torch.Tag.nondeterministic_seeded in func.tags:
            require(not varies, name)
            return self._drawn(partial(func, *args, **kwargs))
        require(name in _KNOWN if varies else not func._schema.is_mutable, name)
        out = func(*args, **kwargs)
        if not varies:
            if name == "lift_fresh" or not func.is_view:
                self._made |= {storage_of(tensor): tensor for tensor in _tensors(out)}
            return out
        casts = name in ("_to_copy", "copy") and out.dtype == torch.float32
        require(all(t.dtype in _TYPES for t in _tensors(out, () if casts else args)), name)
        if name in REWRITES:
            with self, _single_precision():
                if (rewritten := REWRITES[name](*args, **kwargs)) is not NotImplemented:
                    return tree_map(_laid_out_as, out, rewritten)
        self._record(KERNELS.get(name, partial(_formula, name))(out, *args, **kwargs))
        return out

    def _in_place(self, func: Any, name: str, args: Any, kwargs: Mapping[str, Any]) -> Tensor:
        """As a new result, which is then copied. `simplified` saves the copy where it can."""
        target, *others = args
        require(isinstance(target, Tensor) and torch.Tag.inplace_view not in func.tags, name)
        self._thaw(target)
        if name == "copy":
            result = others[0]
            if storage_of(result) == storage_of(target):
                with self:
                    result = result.clone()
        elif torch.Tag.nondeterministic_seeded in func.tags:
            require(not any(map(self._varies, _tensors(others, *kwargs.values()))), name)
            require(target.is_contiguous(), name)
            result = self._drawn(partial(func, target.clone(), *others, **kwargs))
        else:
            func(target.clone(), *others, **kwargs)  # For torch's own errors.
            with self:
                result = getattr(torch.ops.aten, name)(*args, **kwargs)
        require(target.dtype == torch.float32 or {target.dtype, result.dtype} <= {*_TYPES}, name)
        self._record(_cast(target, result))
        return target.copy_(result)

    def _varies(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._varying and tensor.numel() > 0

    def _thaw(self, target: Tensor) -> None:
        """A constant that is about to change has to be made afresh in every step."""
        if (storage := storage_of(target)) in self._varying:
            return
        require(storage in self._made, "a change to a tensor that outlives the step")
        reads = (storage in map(storage_of, op.inputs) for op in self.operations)
        first = next((at for at, read in enumerate(reads) if read), len(self.operations))
        whole = whole_of(target)
        self.operations.insert(first, Operation("copy", whole, [whole.clone()]))
        self._varying.add(storage)

    def _drawn(self, again: Callable[[], Tensor]) -> Tensor:
        out = again().clone()
        require(out.dtype == torch.float32 and out.is_contiguous(), "a draw of this type")
        self.draws.append(Draw(out, again))
        self._varying.add(storage_of(out))
        return out

    def _record(self, operations: Iterable[Operation]) -> None:
        for operation in operations:
            out, inputs = operation.out.detach(), [tensor.detach() for tensor in operation.inputs]
            self.operations.append(operation._replace(out=out, inputs=inputs))
            self._varying.add(storage_of(out))


def storage_of(tensor: Tensor) -> int:
    """The recorder keeps every tensor alive, so no two storages share this."""
    return tensor.untyped_storage()._cdata


def whole_of(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def _tensors(*values: Any) -> list[Tensor]:
    """Those among an operation's arguments or results."""
    tensors = []
    for value in values:
        if isinstance(value, list | tuple):
            tensors += _tensors(*value)
        elif isinstance(value, Tensor):
            is_plain = value.is_cpu and value.layout == torch.strided and not value._is_zerotensor()
            require(is_plain, "a tensor that is not plain memory")
            tensors.append(value)
    return tensors


@contextmanager
def _single_precision() -> Iterator[None]:
    """The numbers in a rewrite must not widen its result, whatever the user's default type is."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _laid_out_as(torchs: Tensor | None, rewritten: Tensor | None) -> Tensor | None:
    if torchs is None or rewritten is None:
        return torchs
    require(rewritten.shape == torchs.shape, "a rewrite that changes the shape")
    if (rewritten.dtype, rewritten.stride()) == (torchs.dtype, torchs.stride()):
        return rewritten
    return torch.zeros_like(torchs).copy_(rewritten)


def _operand(value: Any) -> Tensor:
    require(isinstance(value, Tensor | int | float), "an option of an elementwise operation")
    if isinstance(value, Tensor):
        return value
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)


def _cast(out: Tensor, source: Tensor, **_: Any) -> list[Operation]:
    if out.dtype == torch.bool:
        return [Operation("ne", out, [source, _operand(0)])]
    return [Operation("copy" if out.is_floating_point() else "integer", out, [source])]


def _formula(name: str, out: Tensor, *args: Any, **kwargs: Any) -> list[Operation]:
    k = kwargs.pop("alpha", kwargs.pop("value", 1))
    if name in ("add", "sub", "rsub") and args[2:]:
        args, k = args[:2], args[2]
    require(name in FORMULAS and not kwargs, name)
    operation = Operation(name, out, [_operand(arg) for arg in args], k)
    if out.is_floating_point() or name in PREDICATES:
        return [operation]
    require(name in EXACT and k == 1, name)
    return [operation, *_cast(out, out)]


def _silu_backward(out: Tensor, gradient: Tensor, a: Tensor) -> list[Operation]:
    """`simplified` finds that the forward pass has made the silu already."""
    silu = Operation("silu", torch.empty_like(a), [a])
    return [silu, Operation("silu_backward", out, [gradient, a, silu.out])]


def _cat(out: Tensor, pieces: Sequence[Tensor], axis: int = 0) -> list[Operation]:
    pieces = [piece for piece in pieces if piece.numel()]
    places = out.split([piece.shape[axis] for piece in pieces], axis)
    return [op for pair in zip(places, pieces, strict=True) for op in _cast(*pair)]


def _reduction(
    name: str, start: float, out: Tensor, source: Tensor, axes: Any = None, *_: Any, **__: Any
) -> list[Operation]:
    # Other sums of integers could pass through inexact values.
    counts = (source.dtype, out.dtype) == (torch.bool, torch.int64) and source.numel() < 2**24
    require(out.is_floating_point() or counts or name == "amax", name)
    gone = {axis % max(1, source.dim()) for axis in axes or range(source.dim())}
    shape = [1 if axis in gone else size for axis, size in enumerate(source.shape)]
    if out.numel() == source.numel():
        return [Operation("copy", out.view(shape), [source])]
    return [Operation("copy", out, [_operand(start)]), Operation(name, out.view(shape), [source])]


def _product(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None) -> list[Operation]:
    require(out.is_floating_point() and out.is_contiguous() and a.numel() > 0, "this product")
    if bias is None and out.shape[-1] == 1 and a.stride(-1) != 1:  # Vectors then run along a.
        out, a, b = out.mT, b.mT, a.mT
    return [Operation("product", out, [a, b, _operand(0) if bias is None else bias])]


def _from_start(tensor: Tensor, axis: int, index: Tensor) -> tuple[Tensor, tuple[int, int]]:
    """The entry at place 0 of `axis` for each index, and the size and stride of that axis."""
    require(tensor.dim() == index.dim() > 0, "an index into a single number")
    strides = list(tensor.stride())
    stride, strides[axis] = strides[axis], 0
    return tensor.as_strided(index.shape, strides), (tensor.shape[axis], stride)


def _gather(out: Tensor, source: Tensor, axis: int, index: Tensor, **_: Any) -> list[Operation]:
    starts, along = _from_start(source, axis, index)
    return [Operation("gather", out, [starts, index], along=along)]


def _scatter_add(out: Tensor, a: Tensor, axis: int, index: Tensor, b: Tensor) -> list[Operation]:
    require(out.is_floating_point(), "a scatter of integers")
    (starts, along), values = _from_start(out, axis, index), b.as_strided(index.shape, b.stride())
    return [*_cast(out, a), Operation("scatter", starts, [values, index], along=along)]


def _cholesky(outs: Sequence[Tensor], a: Tensor, **options: bool) -> list[Operation]:
    """The kernel reports a failure itself, so torch's own code for that stays zero."""
    factor, failure = outs
    require(not (options.get("upper") or failure.any()), "this factorisation")
    return [Operation("cholesky", factor, [a])]


def _solve(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
) -> list[Operation]:
    require(not unitriangular, "a unit diagonal")
    views = [out, a, b] if left else [out.mT, a.mT, b.mT]
    return [Operation("solve", views[0], views[1:], k=upper == left)]


# Each takes an operation's result, followed by its arguments.
KERNELS: dict[str, Callable[..., list[Operation]]] = {
    "clone": _cast,
    "_to_copy": _cast,
    "copy": lambda out, _, source, *__: _cast(out, source),
    "silu_backward": _silu_backward,
    "cat": _cat,
    "sum": partial(_reduction, "sum", 0.0),
    "amax": partial(_reduction, "amax", -math.inf),
    "mm": _product,
    "bmm": _product,
    "addmm": lambda out, bias, a, b: _product(out, a, b, bias),
    "gather": _gather,
    "scatter_add": _scatter_add,
    "linalg_cholesky_ex": _cholesky,
    "linalg_solve_triangular": _solve,
}
_KNOWN = {*FORMULAS, *KERNELS, *REWRITES}
