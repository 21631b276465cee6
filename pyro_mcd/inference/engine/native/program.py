"""A recorded step as instructions for kernels.cpp."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_mcd.inference.engine.native.formulas import FORMULAS
from pyro_mcd.inference.engine.native.library import kernels
from pyro_mcd.inference.engine.native.recorder import (
    EXACT_INTEGERS,
    Operation,
    Recorder,
    storage_of,
    whole_of,
)
from pyro_mcd.inference.engine.native.rewrites import UnsupportedError, require
from pyro_mcd.inference.engine.native.simplify import simplified, view_of

# As in kernels.cpp. A panel is as wide as the widest tile. A storage starts on a cache line, and
# has a spare one after it.
_ON_MATRICES = ["product", "cholesky", "solve"]
_KINDS = [*_ON_MATRICES, "sum", "amax", "gather", "scatter", "integer", *FORMULAS]
_INSTRUCTION = np.dtype([("sizes", "i8", 6), ("k", "f8"), ("operands", "i8", (4, 4))])
_PANEL_COLUMNS, _ALIGNMENT = 64, 16
# The slots of a program's own memory. Those of its arguments follow.
_SCRATCH, _CONSTANTS, _FIRST_ARGUMENT = range(3)
MAX_INSTRUCTIONS = 20_000
ShapeAndStrides = tuple[torch.Size, tuple[int, ...]]


class OutOfRangeError(UnsupportedError):
    """The kernels cannot give torch's result for these values, or torch would raise an error."""

    def __init__(self) -> None:
        super().__init__("an index, a large integer or a covariance matrix is out of range")


class Program:
    """What `function` does to tensors that are shaped like `examples`. It changes them in place.

    Python runs only once, here, so what varies between calls has to be a tensor.
    """

    def __init__(self, function: Callable[..., object], examples: Sequence[Tensor]) -> None:
        given = [example.clone(memory_format=torch.contiguous_format) for example in examples]
        try:
            with Recorder(given) as recorder:
                function(*given)
        except Exception as error:  # If the fault is the function's own, it will come up again.
            raise UnsupportedError(error) from error
        self._draws = [draw.again for draw in recorder.draws]
        given += [draw.out for draw in recorder.draws]
        self._layouts = [(tensor.shape, tensor.stride()) for tensor in given]
        # The slot and offset of each storage.
        self._places = {storage_of(t): (slot, 0) for slot, t in enumerate(given, _FIRST_ARGUMENT)}
        operations = simplified(recorder.operations, set(self._places))
        written = {storage_of(operation.out) for operation in operations}
        self._changes = [storage_of(tensor) in written for tensor in given]
        self._constants = self._place_constants(operations, written)
        self._scratch_size = self._place_results(operations)
        every = (row for operation in operations for row in self._instructions(operation))
        self._program = np.array([*itertools.islice(every, MAX_INSTRUCTIONS)], _INSTRUCTION)
        require(len(self._program) < MAX_INSTRUCTIONS, "too many instructions")
        depths = (op.inputs[0].shape[-1] for op in operations if op.name in _ON_MATRICES)
        self._panel_size = (max(depths, default=0) + 1) * _PANEL_COLUMNS

    def __call__(self, tensors: Sequence[Tensor], steps: int, replicas: int) -> None:
        """Each tensor has two more leading axes, of steps and replicas, which may broadcast.

        Several threads may call it at once.
        """
        tensors = [*tensors, *self._drawn(steps, replicas)]
        floats = [_as_floats(tensor) for tensor in tensors]
        memory = self._constants.new_empty(self._scratch_size + self._panel_size)
        slots = [(memory.data_ptr(), 0, 0), (self._constants.data_ptr(), 0, 0)]
        slots += [_slot(*pair, steps, replicas) for pair in zip(floats, self._layouts, strict=True)]
        table, program = np.array(slots, np.int64), self._program
        arrays = program.ctypes.data, len(program), table.ctypes.data, len(table)
        if not kernels().run(*arrays, steps, replicas, memory.data_ptr() + 4 * self._scratch_size):
            raise OutOfRangeError
        for tensor, result, changes in zip(tensors, floats, self._changes, strict=True):
            if changes and result is not tensor:
                tensor.copy_(result)

    def _drawn(self, steps: int, replicas: int) -> list[Tensor]:
        """What the step takes from torch's generator, drawn in the order that it would be."""
        layouts = self._layouts[len(self._layouts) - len(self._draws) :]
        blocks = [self._constants.new_empty(steps * replicas, *shape) for shape, _ in layouts]
        for places in zip(*(block.unbind() for block in blocks), strict=True):
            for place, again in zip(places, self._draws, strict=True):
                place.copy_(again())
        return [block.unflatten(0, (steps, replicas)) for block in blocks]

    def _place_constants(self, operations: Sequence[Operation], written: set[int]) -> Tensor:
        pieces, end = [torch.zeros(0, dtype=torch.float32)], 0
        for tensor in (tensor for operation in operations for tensor in operation.inputs):
            if (storage := storage_of(tensor)) not in written and storage not in self._places:
                self._places[storage] = _CONSTANTS, end
                pieces.append(_as_floats(whole_of(tensor)))
                end += len(pieces[-1])
        return torch.cat(pieces)

    def _place_results(self, operations: Sequence[Operation]) -> int:
        """A place is used again after its last read, while it is still in the cache."""
        last_use = {storage_of(t): op for op in operations for t in (op.out, *op.inputs)}
        free: dict[int, list[int]] = defaultdict(list)
        releases: dict[int, list[_Result]] = defaultdict(list)
        end = 0
        for operation in operations:
            out, ending = operation.out, releases.pop(id(operation), [])
            if (storage := storage_of(out)) not in self._places:
                size = (len(whole_of(out)) // _ALIGNMENT + 2) * _ALIGNMENT
                if old := [
                    old for old in ending if old.size == size and _may_replace(operation, old)
                ]:
                    ending.remove(old[0])
                    free[size].append(old[0].offset)
                offset = free[size].pop() if free[size] else (end := end + size) - size
                self._places[storage] = _SCRATCH, offset
                releases[id(last_use[storage])].append(_Result(storage, size, offset))
            for old_result in ending:
                free[old_result.size].append(old_result.offset)
        return end

    def _instructions(self, operation: Operation) -> Iterator[tuple[object, ...]]:
        name, out, inputs, k, (depth, leap) = operation
        if name in _ON_MATRICES:
            tensors = [out, *(t.expand(*out.shape[:-2], -1, -1) for t in inputs[:2])]
            tensors += [bias.expand(out.shape) for bias in inputs[2:]]
            sizes, strides = list(out.shape), [list(tensor.stride()) for tensor in tensors]
            depth = inputs[0].shape[-1]
        else:
            tensors = list(torch.broadcast_tensors(out, *inputs))
            sizes, strides = _merged_axes(tensors)
        for outer in np.ndindex(*sizes[:-2]):
            operands = []
            for tensor, own in zip(tensors, strides, strict=True):
                slot, offset = self._places[storage_of(tensor)]
                offset += int(tensor.storage_offset()) + sum(map(int.__mul__, outer, own))
                operands.append((slot, offset, own[-2], own[-1]))
            operands += operands[:1] * (4 - len(operands))
            yield (_KINDS.index(name), *sizes[-2:], depth, leap, len(inputs)), k, operands


class _Result(NamedTuple):
    storage: int
    size: int
    offset: int


def _may_replace(operation: Operation, old: _Result) -> bool:
    """Whether it writes each number just where it reads that of the `old` result."""
    reads = (view_of(t)[1:] for t in operation.inputs if storage_of(t) == old.storage)
    return operation.name in FORMULAS and {*reads} == {view_of(operation.out)[1:]}


def _slot(
    tensor: Tensor, layout: ShapeAndStrides, steps: int, replicas: int
) -> tuple[int, int, int]:
    """Its address, and its strides from step to step and from replica to replica.

    It calls no operation of torch's, each of which would make the threads pass Python's lock.
    """
    shape, strides = layout
    axes = [(1, 0), (1, 0), *zip(tensor.shape, tensor.stride(), strict=True)][-2 - len(shape) :]
    (own_steps, by_step), (own_replicas, by_replica), *own = axes
    assert tensor.is_cpu and own_steps in (1, steps) and own_replicas in (1, replicas)  # noqa: PT018
    for (size, stride), recorded in zip(own, zip(shape, strides, strict=True), strict=True):
        assert size == recorded[0] and (stride == recorded[1] or size == 1 or 0 in shape)  # noqa: PT018
    return tensor.data_ptr(), by_step * (own_steps > 1), by_replica * (own_replicas > 1)


def _as_floats(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.float32:
        return tensor
    floats = tensor.float()
    if not tensor.is_floating_point() and (floats.abs() >= EXACT_INTEGERS).any():
        raise OutOfRangeError
    return floats


def _merged_axes(tensors: Sequence[Tensor]) -> tuple[list[int], list[list[int]]]:
    """The fewest axes, but at least two, that run over tensors of one shape; and their strides."""
    by_axis = zip(tensors[0].shape, *(tensor.stride() for tensor in tensors), strict=True)
    axes: list[tuple[int, ...]] = []
    for size, *strides in sorted((a for a in by_axis if a[0] > 1), key=lambda a: -max(a[1:])):
        if axes and list(axes[-1][1:]) == [size * stride for stride in strides]:
            size *= axes.pop()[0]
        axes.append((size, *strides))
    sizes, *each = zip(*[(1,) * (len(tensors) + 1)] * (2 - len(axes)), *axes, strict=True)
    return list(sizes), [list(strides) for strides in each]
