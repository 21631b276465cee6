"""The arguments of one call of a network, whatever their form."""

import copy
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, NamedTuple, Self

from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from pyro_mcd.models.inner_gradients import with_needed_gradients


class Call(NamedTuple):
    """All that their tuples, lists and dicts hold, and how."""

    leaves: list[Any]
    structure: TreeSpec

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self:
        return cls(*tree_flatten((args, kwargs)))

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if _has_axes(leaf)]

    @property
    def rows(self) -> int:
        """How many each tensor has, or 0 if they differ."""
        counts = {len(tensor) for tensor in self.tensors}
        return counts.pop() if len(counts) == 1 else 0

    def made_to(self, net: nn.Module, rows: list[int] | None = None) -> Any:
        """With a copy of these rows, which the network may change in place."""

        def run(tensors: Any) -> Any:
            copies = iter(tensors)
            leaves = [next(copies) if _has_axes(leaf) else _copy(leaf) for leaf in self.leaves]
            args, kwargs = tree_unflatten(leaves, self.structure)
            return net(*args, **kwargs)

        picked = self.tensors if rows is None else [t.detach()[rows] for t in self.tensors]
        return with_needed_gradients(net, run, tuple(picked))


def _has_axes(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.dim() > 0


def _copy(leaf: Any) -> Any:
    """Of an object such as a graph, whose features a network may well overwrite."""
    with suppress(RuntimeError, TypeError):  # It may hold a tensor that has been computed.
        return copy.deepcopy(leaf)
    with suppress(TypeError):
        return copy.copy(leaf)
    return leaf


def form_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """Equal for calls that differ only in their sizes and values. Every step of training asks."""
    leaves: list[Hashable] = [*kwargs]
    rows: list[int] = []
    pending = [*args, *kwargs.values()]
    while pending:
        leaf = pending.pop()
        if isinstance(leaf, Tensor):
            leaves.append((leaf.dim(), leaf.requires_grad))
            rows += leaf.shape[:1]
        elif isinstance(leaf, tuple | list | dict):
            pending += leaf.values() if isinstance(leaf, dict) else leaf
        else:
            leaves.append(leaf if isinstance(leaf, bool) else type(leaf).__name__)
    return bool(rows) and all(count == rows[0] > 1 for count in rows), *leaves
