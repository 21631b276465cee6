"""Leaving out the recorded operations that a step can do without."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from torch import Tensor

from pyro_mcd.inference.engine.native.formulas import FORMULAS
from pyro_mcd.inference.engine.native.recorder import Operation, storage_of

View = tuple[object, ...]
# How a factor of each of these formulas' arguments enters its k. At 0, it cannot.
_POWERS_OF_FACTORS = {
    "mul": (1, 1),
    "div": (1, -1),
    "add": (0, 1),
    "sub": (0, 1),
    "addcmul": (0, 1, 1),
}
# Moving a factor further from 1 than this could change where a float overflows.
_MILDEST = 1e-3


def simplified(operations: Sequence[Operation], given: set[int]) -> list[Operation]:
    """With the same effect on the `given` storages."""
    operations = _without_copies(_needed(operations, given), given)
    return _needed(_with_factors_folded(operations, given), given)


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


def _with_factors_folded(operations: Sequence[Operation], given: set[int]) -> list[Operation]:
    """A product takes a constant factor for free, so it reads past an operation that applies one.

    Autograd makes many of those. Any that nothing reads afterwards is no longer needed.
    """
    varying = given | {storage_of(operation.out) for operation in operations}
    scaled: dict[View, tuple[Tensor, float]] = {}
    mentions: dict[int, list[View]] = defaultdict(list)  # A write makes these entries stale.
    folded = []
    for operation in operations:
        name, out, inputs, k, _ = operation
        inputs = list(inputs)
        for place, power in enumerate(_POWERS_OF_FACTORS.get(name, ())):
            source, factor = scaled.get(view_of(inputs[place]), (inputs[place], 1.0))
            if _MILDEST < abs(factor) < 1 / _MILDEST and (power or factor == 1):
                inputs[place], k = source, k * factor**power
        folded.append(operation._replace(inputs=inputs, k=k))
        changed = storage_of(out)
        for view in mentions.pop(changed, ()):
            scaled.pop(view, None)
        if name in ("copy", "neg", "mul") and out.is_floating_point():
            numbers = [t for t in inputs if not t.dim() and storage_of(t) not in varying]
            others = [t for t in inputs if not any(t is number for number in numbers)]
            if len(others) == 1 and storage_of(others[0]) != changed:
                factor = math.prod(map(float, numbers), start=-1 if name == "neg" else k)
                scaled[view := view_of(out)] = others[0].expand(out.shape), factor
                mentions[changed].append(view)
                mentions[storage_of(others[0])].append(view)
    return folded


def _without_copies(operations: Sequence[Operation], given: set[int]) -> list[Operation]:
    """A formula whose result is only copied writes to the copy's place at once."""
    mentions = Counter(storage_of(t) for op in operations for t in (op.out, *op.inputs))
    kept = list(operations[:1])
    for operation in operations[1:]:
        last, target = kept[-1], operation.out
        is_passed_on = (
            operation.name == "copy"
            and last.name in FORMULAS
            and view_of(last.out) == view_of(operation.inputs[0])
            and mentions[storage_of(last.out)] == 2
            and storage_of(last.out) not in given
        )
        overlaps = (t for t in last.inputs if storage_of(t) == storage_of(target))
        if is_passed_on and all(view_of(tensor) == view_of(target) for tensor in overlaps):
            kept[-1] = last._replace(out=target)
        else:
            kept.append(operation)
    return kept


def _is_whole(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def view_of(tensor: Tensor) -> View:
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()
