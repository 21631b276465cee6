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
# The numbers in the widest vector of any processor.
_MOST_LANES = 16


def simplified(operations: Sequence[Operation], given: set[int]) -> list[Operation]:
    """With the same effect on the `given` storages."""
    operations = _without_copies(_needed(operations, given), given)
    operations = _without_repeats(_with_factors_folded(operations, given), given)
    return _needed(_with_products_fused(_needed(operations, given), given), given)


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


def _without_repeats(operations: Sequence[Operation], given: set[int]) -> list[Operation]:
    """A formula that has been taken of the same values before is read from there."""
    writes = Counter([*given, *(storage_of(operation.out) for operation in operations)])
    versions: Counter[int] = Counter()
    results: dict[object, Tensor] = {}
    moved: dict[int, Tensor] = {}

    def read(tensor: Tensor) -> Tensor:
        if (first := moved.get(storage_of(tensor))) is None:
            return tensor
        return first.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def value(tensor: Tensor) -> object:
        if tensor.dim() or storage_of(tensor) in writes:
            return view_of(tensor), versions[storage_of(tensor)]
        return repr(tensor.item())

    kept = []
    for name, out, inputs, k, along in operations:
        operation = Operation(name, out, [*map(read, inputs)], k, along)
        if name in FORMULAS and writes[storage_of(out)] == 1 and _is_whole(out):
            key = name, k, out.dtype, view_of(out)[1:], *map(value, operation.inputs)
            if (first := results.setdefault(key, out)) is not out:
                moved[storage_of(out)] = first
                continue
        versions[storage_of(out)] += 1
        kept.append(operation)
    return kept


def _with_products_fused(operations: Sequence[Operation], given: set[int]) -> list[Operation]:
    """An addition or a sum multiplies as it goes, if nothing else reads the product."""
    mentions = Counter(
        [*given, *(storage_of(t) for op in operations for t in (op.out, *op.inputs))]
    )
    products: dict[View, Operation] = {}
    readers: dict[int, list[View]] = defaultdict(list)  # A write makes these entries stale.
    fused = []
    for operation in operations:
        name, out, inputs, k, _ = operation
        for view in readers.pop(storage_of(out), ()):
            products.pop(view, None)
        fused.append(operation)
        if name == "mul" and out.is_floating_point() and mentions[storage_of(out)] == 2:
            products[view_of(out)] = operation
            for tensor in inputs:
                readers[storage_of(tensor)].append(view_of(out))
        elif name == "add":
            for term, other in (inputs[::-1], inputs)[: 1 + (k == 1)]:
                if product := products.get(view_of(term)):
                    fused[-1] = Operation("addcmul", out, [other, *product.inputs], k * product.k)
        elif name == "sum" and (product := products.get(view_of(inputs[0]))) and product.k == 1:
            factors = [tensor.expand(inputs[0].shape) for tensor in product.inputs]
            # Only sums along consecutive numbers have a quick kernel for this.
            is_long = factors[0].shape[-1] >= _MOST_LANES * out.shape[-1]
            if is_long and all(tensor.stride(-1) == 1 for tensor in factors):
                fused[-1] = operation._replace(inputs=factors)
    return fused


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
