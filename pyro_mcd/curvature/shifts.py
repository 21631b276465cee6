"""J(x) δ: what the curvature adds to the outputs of each draw."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd.curvature.covariance import Curvature
from pyro_mcd.curvature.jacobian import Jacobian
from pyro_mcd.models.base import Values
from pyro_mcd.models.batch import Batch, blocks

DIRECTION_BUDGET = 2**23
# With this few outputs, forming each example's J costs less than a forward product for each δ.
FEW_OUTPUTS = 2
# This many δ judge how far the curvature moves a row, for so many rows at a time.
PROBES, PROBED_ROWS = 8, 512


class Shifts:
    """Those of `count` draws, which are the same whatever examples are asked for together.

    Draws come in pairs, δ and −δ, so that the mean stays where it was. Where each δ costs a pass
    through the network, it serves two such pairs, unless it is also the sites' own draw.
    """

    def __init__(self, curvature: Curvature, jacobian: Jacobian, count: int, seed: int) -> None:
        self._curvature, self._jacobian, self._seed = curvature, jacobian, seed
        at_once = max(1, DIRECTION_BUDGET // len(curvature.scale))
        self._by_rows = curvature.outputs.sum() <= FEW_OUTPUTS and count <= 2 * at_once
        every = range(math.ceil(count / (2 if self._by_rows or curvature.replaces_draws else 4)))
        self._groups = [every[start : start + at_once] for start in every[::at_once]]
        self._picks = torch.arange(count) // 2 % len(every)
        self._signs = (1 - torch.arange(count) % 2 * 2).view(-1, 1, 1)

    def at(self, *batches: Batch, runs: Sequence[Callable[[Values], Tensor]] = ()) -> Tensor:
        """Of shape (draws, examples, width), in float64 on the CPU.

        `runs` are the model's `outputs_at` these examples, if the guide's draws have been run.
        """
        curvature, jacobian = self._curvature, self._jacobian
        with jacobian.differentiating():
            found = self._products([*map(jacobian.prepared, batches)], runs)
        return (torch.cat(found) * curvature.outputs)[self._picks].double().mul_(self._signs)

    def along(
        self, x: Batch, directions: Tensor, at: Callable[..., Tensor] | None = None
    ) -> Tensor:
        """Those of some `directions`, on the model's device."""
        with (jacobian := self._jacobian).differentiating():
            shifts = jacobian.forward_by_any_means(jacobian.prepared(x), directions, at)
        return shifts.mul_(self._curvature.outputs.to(shifts.device))

    def least_moved(self, versions: Tensor) -> Tensor:
        """Of each row's `versions` (versions, rows, inputs), the one that δ moves least."""
        # The draws' own δ would favour a version whose shifts are small by chance.
        probes = self._curvature.draw(range(PROBES), spawn_seed(self._seed, 6), alone=False)
        probes, rows = probes.to(self._jacobian.weights[0]), versions.flatten(0, 1)
        shifts = (self.along(x, probes) for x in rows.split(PROBED_ROWS))
        sizes = torch.cat([each.square().sum(0).flatten(1).sum(1).cpu() for each in shifts])
        return versions[sizes.view(versions.shape[:2]).argmin(0), range(versions.shape[1])]

    def one_by_one(self, x: Batch) -> Iterator[Tensor]:
        """Those of a dense output, each with a leading axis of one, on the model's device."""
        curvature, jacobian = self._curvature, self._jacobian
        with jacobian.differentiating():
            at = jacobian.at(jacobian.prepared(x))
        for draw in range(0, len(self._picks), 2):
            direction = curvature.draw(range(draw // 2, draw // 2 + 1), self._seed, alone=False)
            yield (shift := self.along(x, direction.to(jacobian.weights[0]), at))
            yield -shift

    def directions(self, draws: range) -> Tensor:
        """The δ of these draws."""
        picks = self._picks[draws.start : draws.stop]
        found = [
            self._drawn(group)[own - group.start]
            for group in self._groups
            if len(own := picks[(picks >= group.start) & (picks < group.stop)])
        ]
        return torch.cat(found) * self._signs[draws.start : draws.stop, 0].to(found[0])

    def _drawn(self, group: range) -> Tensor:
        directions = self._curvature.draw(group, self._seed, alone=len(self._groups) == 1)
        return directions.to(self._jacobian.weights[0])

    def _products(
        self, batches: list[Batch], runs: Sequence[Callable[..., Tensor]]
    ) -> list[Tensor]:
        """For each group of directions, by the first way that every layer has a derivative for."""
        jacobian, outputs = self._jacobian, self._curvature.outputs

        def over(pieces: Sequence[Any], product: Callable[[Any, Tensor], Tensor]) -> list[Tensor]:
            groups = map(self._drawn, self._groups)
            return [torch.cat([product(each, own) for each in pieces], 1).cpu() for own in groups]

        before, after = jacobian.activations(batches[0])
        has_trunk = before > after and not jacobian.model.is_built_in
        if has_trunk and runs and getattr(jacobian.model, "replaced_dropout", None) is None:
            with suppress(RuntimeError):
                return over([partial(jacobian.through, run) for run in runs], jacobian.forward)
        if has_trunk or not self._by_rows:  # Going by rows runs a trunk again for each output.
            together = len(self._groups[0]) if jacobian.vectorises else 1
            sizes = [jacobian.examples_at_once(x, together) // 8 for x in batches]  # For the cache.
            pieces = [p for x, n in zip(batches, sizes, strict=True) for p in blocks(x, max(1, n))]
            with suppress(RuntimeError):
                return over([*map(jacobian.at, pieces)], jacobian.forward)
            self._by_rows = True
        most = jacobian.gradients_at_once
        pieces = [p for x in batches for p in blocks(x, min(jacobian.examples_at_once(x), most))]
        return over(pieces, partial(jacobian.forward_by_rows, outputs=outputs))
