"""A network's input: one tensor, or a tuple or dict of tensors with the same examples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Batch = Tensor | tuple[Tensor, ...] | dict[str, Tensor]
# Given its number, one pass over data that is not held in memory.
Epochs = Callable[[int], Iterator[tuple[Batch, Tensor]]]
SHUFFLED_NUMBERS = 2**24
ROW_BY_ROW = (
    "Each input and the output need one row for each example, since rows are shuffled and batched. "
    "Pad many graphs to one size, as features (graphs, nodes, k) and an adjacency (graphs, nodes, "
    "nodes). Keep one large graph, or any input that all rows share, in a buffer of the network; "
    "x can then be the numbers of the nodes to predict. For any other input, use bayesian, its "
    "sample and Prediction.from_outputs."
)


def parts(x: Batch) -> list[Tensor]:
    if isinstance(x, Tensor):
        return [x]
    return list(x.values() if isinstance(x, Mapping) else x)


def rebuilt(like: Batch, tensors: Sequence[Tensor]) -> Batch:
    """The inverse of `parts`."""
    if isinstance(like, Tensor):
        return tensors[0]
    return dict(zip(like, tensors, strict=True)) if isinstance(like, Mapping) else tuple(tensors)


def each(function: Callable[[Tensor], Tensor], x: Batch) -> Batch:
    return function(x) if isinstance(x, Tensor) else rebuilt(x, [*map(function, parts(x))])


def count_examples(x: Batch) -> int:
    return parts(x)[0].shape[0]


def take(x: Batch, examples: Any) -> Batch:
    return each(lambda part: part[examples], x)


def blocks(x: Batch, size: int) -> Iterator[Batch]:
    return (take(x, slice(start, start + size)) for start in range(0, count_examples(x), size))


def to_device(x: Batch, device: torch.device) -> Batch:
    return each(lambda part: part.to(device), x)


def floats_as(x: Batch, dtype: torch.dtype) -> Batch:
    """Change the precision of real numbers, and leave tokens and masks as they are."""
    return each(lambda t: t.to(dtype) if t.dtype != dtype and t.is_floating_point() else t, x)


def describe(x: Batch) -> str:
    return " and ".join(
        f"{'floats' if part.is_floating_point() else 'integers'} "
        f"with rows of shape {tuple(part.shape[1:])}"
        for part in parts(x)
    )


def shuffled_rows(x: Batch, seed: int, rows: Tensor | None = None) -> Sequence[Tensor]:
    """The positions of `x`, or `rows` among them, as shuffled blocks that are cheap to copy."""
    count = count_examples(x) if rows is None else len(rows)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    size = max(1, SHUFFLED_NUMBERS // sum(part[0].numel() for part in parts(x)))
    return (order if rows is None else rows[order]).split(size)


def standardised(x: Tensor, centre: Tensor, unit: Tensor, compression: Tensor | None) -> Tensor:
    """`compression` has three sizes for each column: a knee, and the ends of a window beyond it.

    Values in the window are compressed, by a logarithm that starts at the knee. No other value is.
    """
    z = (x - centre) / unit
    if compression is None:
        return z
    knee, near, far = compression
    beyond = torch.where((z.abs() >= near) & (z.abs() <= far), z.abs() / knee, 1).clamp_min(1)
    return z / beyond * (1 + beyond.log())
