"""Leaving out the recorded operations that a step can do without."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from pyro_mcd.inference.engine.native.formulas import FORMULAS
from pyro_mcd.inference.engine.native.recorder import Operation, storage_of, whole_of


def simplified(operations: Sequence[Operation], given: set[int]) -> list[Operation]:
    """With the same effect on the `given` storages."""
    return _without_copies(_needed(operations, given), given)


def _needed(operations: Sequence[Operation], given: set[int]) -> list[Operation]:
    needed, wanted = [], set(given)
    for operation in reversed(operations):
        out, inputs = operation.out, operation.inputs
        if storage_of(out) in wanted and all(tensor.numel() for tensor in (out, *inputs)):
            if operation.name in FORMULAS and out.is_contiguous() and _is_whole(out):
                wanted.remove(storage_of(out))
            wanted.update(map(storage_of, inputs))
            needed.append(operation)
    return needed[::-1]


def _without_copies(operations: Sequence[Operation], given: set[int]) -> list[Operation]:
    """A formula whose result is only copied writes to the copy's place at once."""
    mentions = Counter(storage_of(t) for op in operations for t in (op.out, *op.inputs))
    kept = list(operations[:1])
    for operation in operations[1:]:
        last, target = kept[-1], operation.out
        is_passed_on = (
            operation.name == "copy"
            and last.name in FORMULAS
            and _view(last.out) == _view(operation.inputs[0])
            and mentions[storage_of(last.out)] == 2
            and storage_of(last.out) not in given
        )
        overlaps = (t for t in last.inputs if storage_of(t) == storage_of(target))
        if is_passed_on and all(_view(tensor) == _view(target) for tensor in overlaps):
            kept[-1] = last._replace(out=target)
        else:
            kept.append(operation)
    return kept


def _is_whole(tensor: Tensor) -> bool:
    return tensor.numel() == len(whole_of(tensor))


def _view(tensor: Tensor) -> tuple[object, ...]:
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()
