"""A recorded step as instructions for kernels.cpp, over one block of memory."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from pyro_mcd.inference.engine.native.formulas import FORMULAS
from pyro_mcd.inference.engine.native.library import kernels
from pyro_mcd.inference.engine.native.recorder import Operation, Recorder, UnsupportedError

# As in kernels.cpp. A panel is as wide as the widest tile. A storage starts on a cache line, and
# has a spare one after it.
_KINDS = ["sum", "amax", "product", *FORMULAS]
_INSTRUCTION = np.dtype([("sizes", "i8", 5), ("k", "f8"), ("operands", "i8", (4, 4))])
_PANEL_COLUMNS, _ALIGNMENT = 32, 16
MAX_INSTRUCTIONS = 20_000


class Program:
    """What `function` does to tensors that are shaped like `examples`. It changes them in place.

    Python runs only once, here, so what varies between calls has to be a tensor.
    """

    def __init__(self, function: Callable[..., object], examples: Sequence[Tensor]) -> None:
        examples = [example.clone(memory_format=torch.contiguous_format) for example in examples]
        with Recorder() as recorder:
            function(*examples)
        self._shapes = [example.shape for example in examples]
        # The slot and offset of each storage. Slot 0 is the program's own memory.
        self._places = {_storage(example): (slot, 0) for slot, example in enumerate(examples, 1)}
        operations = _needed(recorder.operations, set(self._places))
        self._memory = self._allocate(operations)
        every = (row for operation in operations for row in self._instructions(operation))
        self._program = np.array([*itertools.islice(every, MAX_INSTRUCTIONS)], _INSTRUCTION)
        if len(self._program) == MAX_INSTRUCTIONS:
            raise UnsupportedError("too many instructions")
        self._panel = torch.zeros((self._program["sizes"][:, 3].max() + 1) * _PANEL_COLUMNS)

    def __call__(self, tensors: Sequence[Tensor], steps: int, replicas: int) -> None:
        """Each tensor has two more leading axes, of steps and replicas, which may broadcast."""
        slots, kept = [(self._memory.data_ptr(), 0, 0)], []
        for tensor, shape in zip(tensors, self._shapes, strict=True):
            kept.append(tensor := tensor.float().expand(steps, replicas, *shape))
            assert tensor.is_cpu and tensor[0, 0].is_contiguous()  # noqa: PT018
            slots.append((tensor.data_ptr(), tensor.stride(0), tensor.stride(1)))
        table, program = np.array(slots, np.int64), self._program
        kernels()(
            program.ctypes.data,
            len(program),
            table.ctypes.data,
            steps,
            replicas,
            self._panel.data_ptr(),
        )

    def _allocate(self, operations: Sequence[Operation]) -> Tensor:
        """Constants get places of their own. A result's place is used again after its last read."""
        last_use = {_storage(t): i for i, op in enumerate(operations) for t in (op.out, *op.inputs)}
        free: dict[int, list[int]] = defaultdict(list)
        releases, constants, end = defaultdict(list), [], 0
        for index, operation in enumerate(operations):
            for tensor in (*operation.inputs, operation.out):
                if (storage := _storage(tensor)) in self._places:
                    continue
                whole = _whole(tensor)
                size, is_result = (
                    (len(whole) // _ALIGNMENT + 2) * _ALIGNMENT,
                    tensor is operation.out,
                )
                offset = (
                    free[size].pop() if is_result and free[size] else (end := end + size) - size
                )
                self._places[storage] = 0, offset
                if is_result:
                    releases[last_use[storage]].append((size, offset))
                elif any(_storage(later.out) == storage for later in operations[index:]):
                    raise UnsupportedError("it changes a tensor that it was not given")
                else:
                    constants.append((offset, whole))
            for size, offset in releases.pop(index, ()):
                free[size].append(offset)
        memory = torch.zeros(end)
        for offset, values in constants:
            memory[offset : offset + len(values)] = values
        return memory

    def _instructions(self, operation: Operation) -> Iterator[tuple[object, ...]]:
        name, out, inputs, k = operation
        if name == "product":
            if self._places[_storage(out)][0] or out.numel() != len(_whole(out)):
                raise UnsupportedError("a product in place")
            tensors, depth = [out, *inputs[:2], inputs[2].expand(out.shape)], inputs[0].shape[1]
            sizes, strides = list(out.shape), [list(tensor.stride()) for tensor in tensors]
        else:
            tensors, depth = list(torch.broadcast_tensors(out, *inputs)), 0
            sizes, strides = _merged_axes(tensors)
        for outer in np.ndindex(*sizes[:-2]):
            operands = [(0, 0, 0, 0)] * 4
            for place, (tensor, own) in enumerate(zip(tensors, strides, strict=True)):
                slot, offset = self._places[_storage(tensor)]
                offset += int(tensor.storage_offset()) + sum(map(int.__mul__, outer, own))
                operands[place] = slot, offset, own[-2], own[-1]
            yield (_KINDS.index(name), *sizes[-2:], depth, len(inputs)), k, operands


def _storage(tensor: Tensor) -> int:
    """The recorded operations keep every tensor alive, so no two storages share this."""
    return tensor.untyped_storage()._cdata


def _whole(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def _needed(operations: Sequence[Operation], wanted: set[int]) -> list[Operation]:
    needed = []
    for operation in reversed(operations):
        if _storage(operation.out) in wanted and all(t.numel() for t in operation.inputs):
            wanted.update(map(_storage, operation.inputs))
            needed.append(operation)
    return needed[::-1]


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
