"""Running what comes before a network's first random weight once, for any number of draws."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

from pyro_mcd._utils.global_state import generator_state
from pyro_mcd.guides.uses import tensors_in
from pyro_mcd.models.running import ValueReads

_warn_of_slow_vmap = torch._C._functorch._set_vmap_fallback_warning_enabled  # type: ignore[attr-defined]


class Once:
    """Stands for `run`, a function of weights. Call it without gradients.

    The first call records torch's operations from the first one that reads a weight. Later calls
    repeat those alone, and may be made under `vmap` or `jvp`. Where that would not give what `run`
    gives, as when its Python takes another path for another draw, `run` itself is called.
    """

    def __init__(self, run: Callable[[Any], Any]) -> None:
        self._run, self.has_run = run, False
        self._recording: _Recording | None = None

    def __call__(self, weights: Sequence[Tensor]) -> Any:
        if not self.has_run:
            self.has_run = True
            with ValueReads() as reads, _Recorder(weights, reads) as recorder:
                output = self._run(weights)
            self._recording = recorder.finished(output)
            return output
        if self._recording is not None:
            # A bare operation would print this warning itself, past Python's filters.
            _warn_of_slow_vmap(False)
            try:
                return self._recording.repeat(weights)
            except _OtherPathError:
                self._recording = None
            finally:
                _warn_of_slow_vmap(True)
        return self._run(weights)


class Watching(TorchDispatchMode):
    """A base for watching operations that is spared the import of torch's compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def memory_of(value: Any) -> StorageWeakRef | None:
    """Equal for a tensor and its views."""
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return StorageWeakRef(value.untyped_storage()) if is_dense else None


def written_by(operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The memory that it changes in place."""
    formal = operation._schema.arguments if operation._schema.is_mutable else ()
    given = {each.name: value for each, value in zip(formal, args, strict=False)} | dict(kwargs)
    changed = [given.get(a.name) for a in formal if a.alias_info and a.alias_info.is_write]
    return [memory for memory in map(memory_of, tree_leaves(changed)) if memory is not None]


class _OtherPathError(Exception):
    """Python would have seen another number or shape than it did in the recorded draw."""


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor that each draw has of its own."""

    number: int


class _Step(NamedTuple):
    """`seen` is what Python could see of the results, and `spent` are slots that no more reads."""

    operation: Any
    arguments: list[Any]
    structure: TreeSpec
    results: list[_Slot | None]
    seen: list[Any]
    spent: list[_Slot]


def _seen(results: list[Any]) -> list[Any]:
    return [each.shape if isinstance(each, Tensor) else each for each in results]


@dataclass
class _Recording:
    """`starts` has the earlier tensors that the steps change, as they were before that."""

    steps: list[_Step] = field(default_factory=list)
    starts: dict[_Slot, Tensor] = field(default_factory=dict)
    output: Any = None
    surviving: list[tuple[Tensor, _Slot]] = field(default_factory=list)

    def repeat(self, weights: Sequence[Tensor]) -> Any:
        held: dict[Any, Tensor] = {_Slot(number): w for number, w in enumerate(weights)}
        held |= {slot: tensor.clone() for slot, tensor in self.starts.items()}
        for step in self.steps:
            leaves = [held[each] if isinstance(each, _Slot) else each for each in step.arguments]
            args, kwargs = tree_unflatten(leaves, step.structure)
            results = tree_leaves(step.operation(*args, **kwargs))
            if _seen(results) != step.seen:
                raise _OtherPathError
            held.update(zip(step.results, results, strict=True))
            for slot in step.spent:
                del held[slot]
        return copy.deepcopy(self.output, {id(old): held[slot] for old, slot in self.surviving})


class _Recorder(Watching):
    """It holds no tensor of a draw's own, so that memory is freed as in any other run."""

    def __init__(self, weights: Sequence[Tensor], reads: ValueReads) -> None:
        super().__init__()
        self._reads, self._device = reads, weights[0].device
        self._slots = WeakIdKeyDictionary({w: _Slot(number) for number, w in enumerate(weights)})
        self._count, self._drawn = len(weights), set(map(memory_of, weights))
        self._weights = set(map(_address, weights))
        self._earlier: dict[StorageWeakRef | None, dict[int, Tensor]] = {}
        self._generators, self._differentiable = generator_state(self._device), _has_tangents()
        self._recording: _Recording | None = _Recording()
        self._saves_work = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._recording is not None and not self._recording.steps:
            tensors = list(tensors_in([*args, *kwargs.values()]))
            addresses = (_address(t) for t in tensors if t.layout == torch.strided)
            if kwargs.get("generator") is None and self._weights.isdisjoint(addresses):
                self._saves_work |= len(tensors) > 1  # Copies and views alone cost too little.
                return func(*args, **kwargs)
            self._reads.found = False
            # Random numbers that came earlier would be the same in every draw.
            if not (self._saves_work and generator_state(self._device).equal(self._generators)):
                self._recording = None
        # Inner gradients, and an `autograd.Function`'s own derivative, are not in its operations.
        if torch.is_grad_enabled() or _has_tangents() != self._differentiable:
            self._recording = None
        leaves, structure = tree_flatten((args, kwargs))
        self._note(leaves, written_by(func, args, kwargs))
        arguments = [self._slots.get(a, a) if isinstance(a, Tensor) else a for a in leaves]
        result = func(*args, **kwargs)
        if self._recording is not None:
            results = tree_leaves(result)
            slots = [self._slot_for(each) if isinstance(each, Tensor) else None for each in results]
            self._recording.steps.append(
                _Step(func, arguments, structure, slots, _seen(results), [])
            )
        return result

    def _note(self, leaves: list[Any], written: Sequence[Any] = ()) -> None:
        """Tensors that no step has made stay as they are, or each draw changes a copy."""
        for tensor in leaves:
            if self._recording and isinstance(tensor, Tensor) and tensor not in self._slots:
                if (memory := memory_of(tensor)) is not None and memory in self._drawn:
                    self._recording = None
                self._earlier.setdefault(memory, {})[id(tensor)] = tensor
        for memory in written:
            if self._recording and memory in self._earlier:
                tensor, *views = self._earlier.pop(memory).values()
                self._recording.starts[slot := self._slot_for(tensor)] = tensor.clone()
                for step in self._recording.steps:
                    step.arguments[:] = [slot if a is tensor else a for a in step.arguments]
                self._recording = None if views else self._recording

    def _slot_for(self, tensor: Tensor) -> _Slot:
        if (memory := memory_of(tensor)) not in self._earlier:
            self._drawn.add(memory)
        self._slots[tensor], self._count = _Slot(self._count), self._count + 1
        return self._slots[tensor]

    def finished(self, output: Any) -> _Recording | None:
        self._note(tree_leaves(output))
        if (recording := self._recording) is None or self._reads.found or not recording.steps:
            return None
        recording.output, recording.surviving = output, list(self._slots.items())
        needed = set(self._slots.values())
        for step in reversed(recording.steps):
            slots = {each for each in (*step.arguments, *step.results) if isinstance(each, _Slot)}
            step.spent.extend(slots - needed)
            needed |= slots
        return recording


def _address(tensor: Tensor) -> int:
    """Quicker than `memory_of`, but another tensor may get it once this one is freed."""
    return tensor.untyped_storage()._cdata


def _has_tangents() -> bool:
    return torch._C._is_fwd_grad_enabled()
