"""G = Σ Jᵀ Λ J over the training rows, in one pass and in bounded memory."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from pyro_mcd._utils.global_state import seeded
from pyro_mcd.curvature.fisher import Fisher
from pyro_mcd.curvature.jacobian import Jacobian
from pyro_mcd.curvature.structure import MAX_RANK, affordable_rank, choose_structure
from pyro_mcd.data.dataset import Examples
from pyro_mcd.models.batch import Batch, count_examples, take

# How many squared gradients, at least, estimate the diagonal.
DIAGONAL_TERMS = 256
GRAM_BLOCK = 192
# Each term of a dense output costs a pass over a whole image. Beyond this many, even a few weights
# get random sums of them, of which this many leave an error of about 1% in a standard deviation.
EXACT_DENSE_TERMS, DENSE_SUMS = 2**14, 2**12


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The eigenvalues of G, for weights that are measured in `units`.

    Attributes:
        vectors: its eigenvectors, as rows; or those of B Bᵀ, if G = Bᵀ B for the `factor` B.
            A diagonal G has none.
        observations: how many terms of rank one G has.
        is_sketch: whether B has fewer rows than that, each a sum of terms with random signs.
        outputs: which of the network's outputs the rows inform.
        squared_norm: that of the mean weights.
        common_unit: the prior's one unit for all the weights, if it has only one.
    """

    structure: str
    values: Tensor
    vectors: Tensor | None
    factor: Tensor | None
    observations: int
    is_sketch: bool
    units: Tensor
    outputs: Tensor
    squared_norm: float
    common_unit: float | None

    def eigenvectors(self, chosen: Tensor) -> Tensor:
        if self.vectors is None:
            return self.values.new_empty(0, len(self.units))
        if self.factor is None:
            return self.vectors[chosen]
        return (self.vectors[chosen] / self.values[chosen, None].sqrt()) @ self.factor


def gauss_newton(
    jacobian: Jacobian,
    batches: Iterable[Examples],
    rows: int,
    structure: bool | str,
    units: Tensor,
    seed: int,
    max_rank: int = MAX_RANK,
    discounts_misses: bool = False,
) -> Spectrum:
    """`batches` hold `rows` rows in all, in a random order, so that like rows share no sum.

    `Fisher` says what it is to discount a miss.
    """
    weights = len(units)
    with seeded(seed, units.device), jacobian.differentiating():
        first = next(batches := iter(batches))
        example = jacobian.prepared(take(first.x, slice(2)))
        fisher = Fisher(jacobian.model.with_known_noise, jacobian.outputs(example))
        observations = rows * fisher.directions
        structure, asked = choose_structure(structure, observations, weights), structure
        size = min(observations, weights)
        if structure == "low-rank":
            size = min(size, affordable_rank(weights), max_rank)
        is_sketch = size < min(observations, weights)
        sums = (
            DIAGONAL_TERMS if structure == "diagonal" else 2 * size if is_sketch else observations
        )
        if jacobian.model.is_dense and sums > EXACT_DENSE_TERMS and asked != "full":
            sums = min(sums, max(DENSE_SUMS, 16 * weights))
        passes = min(fisher.directions, math.ceil(sums / rows))
        batches, group = chain([first], batches), max(1, rows * passes // sums)
        informed = fisher.informed
        terms = _root_rows(jacobian, batches, passes, group, informed, discounts_misses)
        kept = None if structure == "diagonal" else size
        values, vectors, factor = _decompose(terms, units, kept, jacobian.weights[0].dtype)
    if not values.isfinite().all():
        raise ValueError("the network's gradients are not finite on the training rows")
    norm = sum(float(weight.double().square().sum()) for weight in jacobian.weights)
    outputs, unit = informed.cpu(), common_unit(units)
    return Spectrum(
        structure, values, vectors, factor, observations, is_sketch, units, outputs, norm, unit
    )


def common_unit(units: Tensor) -> float | None:
    return float(units[0]) if units.min() == units.max() else None


def gauss_newton_matrix(jacobian: Jacobian, batches: Iterable[Examples]) -> tuple[Tensor, Tensor]:
    """G itself, and which outputs the rows inform."""
    size, like = jacobian.sites.size, jacobian.weights[0]
    total = like.new_zeros(size, size, dtype=torch.float64)
    with seeded(0, like.device), jacobian.differentiating():
        first = next(batches := iter(batches))
        example = jacobian.outputs(jacobian.prepared(take(first.x, slice(2))))
        fisher = Fisher(jacobian.model.with_known_noise, example)
        batches = chain([first], batches)
        for block in _root_rows(jacobian, batches, fisher.directions, 1, fisher.informed):
            total.addmm_((block := block.double()).T, block)
    return total, fisher.informed.cpu()


def _root_rows(
    jacobian: Jacobian,
    batches: Iterable[Examples],
    passes: int,
    group: int,
    informed: Tensor,
    discounts_misses: bool = False,
) -> Iterator[Tensor]:
    """Blocks of rows b with E[Σ b bᵀ] = G. It adds the outputs that it meets to `informed`.

    Each row sums `group` examples and one pass's share of the directions of Λ, with random signs.
    With one example and one direction the signs cancel, and the sum is G itself.
    """
    at_once, model, values = 0, jacobian.model, jacobian.sites.values(jacobian.weights)
    for batch in batches:
        if not at_once:
            at_once = jacobian.examples_at_once(jacobian.prepared(take(batch.x, slice(2))))
            group = min(group, at_once)
            at_once = group * min(at_once // group, jacobian.gradients_at_once)
        for start in range(0, len(batch.y), at_once):
            rows, y, weights = batch.take(slice(start, start + at_once))
            x, count = jacobian.prepared(rows), len(y)
            counts, targets = model.counts(values, x, y), y if discounts_misses else None
            fisher = Fisher(model.with_known_noise, jacobian.outputs(x), counts, targets)
            informed |= fisher.informed
            signs = 2.0 * torch.randint(2, (count, fisher.directions)) - 1
            if weights is not None:
                signs = signs * weights[:, None].cpu().sqrt()
            shares = torch.arange(signs.shape[1]) % passes
            for turns in torch.arange(passes).split(_turns_at_once(jacobian, x, group, passes)):
                vectors = torch.stack([fisher.root_times(signs * (shares == t)) for t in turns])
                sites = jacobian.backward(x, vectors, min(group, count))
                yield torch.cat([s.reshape(s.shape[:2].numel(), -1) for s in sites], 1)


def _turns_at_once(jacobian: Jacobian, x: Batch, group: int, passes: int) -> int:
    """As many as keep the gradients within their budget, and the activations within twice it."""
    count = count_examples(x)
    turns = max(1, min(passes, jacobian.gradients_at_once // math.ceil(count / group)))
    while turns > 1 and 2 * jacobian.examples_at_once(x, turns) < count:
        turns //= 2
    return turns


def _decompose(
    terms: Iterable[Tensor], units: Tensor, size: int | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """In float64, since the eigenvalues of clean data span twelve orders of magnitude."""
    if size is None:
        squares, own = torch.zeros_like(units), units.to(dtype)
        for block in terms:  # A gradient with a vast unit could vanish if it were squared first.
            squares += block.mul_(own).square_().sum(0)
        return squares, None, None
    is_square, done = size == len(units), 0
    total = units.new_zeros(size, len(units), dtype=torch.float64 if is_square else dtype)
    for block in terms:
        if is_square:
            total.addmm_((block := block.double()).T, block)
        else:
            places = torch.arange(done, done := done + len(block), device=units.device) % size
            total.index_add_(0, places, block)
    factor = None if is_square else total * units
    matrix = total * units * units[:, None] if factor is None else _lower_gram(factor)
    if not matrix.isfinite().all():
        return matrix, None, None
    values, vectors = torch.linalg.eigh(matrix)
    return values.clamp_min(0), vectors.T, factor


def _lower_gram(factor: Tensor) -> Tensor:
    """B Bᵀ on and below the diagonal, which is all that `eigh` reads, at about half the cost."""
    gram = factor.new_zeros(len(factor), len(factor))
    for start in range(0, len(factor), GRAM_BLOCK):
        end = start + GRAM_BLOCK
        gram[start:end, :end] = factor[start:end] @ factor[:end].T
    return gram
