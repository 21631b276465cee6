"""How the curvature's shifts reach a prediction that is not linear in the outputs."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

# A draw that is shifted by this many nats, up or down, is too doubtful to exceed `highest`.
LOST_NATS = 2.0


@dataclass(frozen=True, eq=False)
class Link:
    """What a softmax or an exponential needs beside the shifts, each with a value for each output.

    Both are convex where they are small, so a symmetric shift would raise their mean. An
    exponential also makes a large shift up absurd, and so too a trend that is followed far up.

    Attributes:
        offset: what keeps the mean prediction over the training rows where it was without shifts.
        limit: for a logarithm, the shift up beyond which the value grows only in proportion.
        highest: the highest ordinary output on training rows. The further a draw is shifted,
            up or down, the less it keeps of what it has above that.
        nat: the change of output that multiplies the value by e.
        lost: the shift at which a draw keeps nothing above `highest`; by default `LOST_NATS`.
    """

    offset: Tensor
    limit: Tensor | None = None
    highest: Tensor | None = None
    nat: Tensor | None = None
    lost: Tensor | None = None

    def widened(self, factor: float) -> Self:
        """For shifts that are `factor` times those that it was fitted to. No bound is loosened."""
        lost = None if self.nat is None else self._lost(self.nat) * min(factor, 1)
        return replace(self, offset=factor**2 * self.offset, lost=lost)

    def moved(self, outputs: Tensor, shifts: Tensor) -> Tensor:
        """`outputs` + `shifts`, as amended. Both have the outputs along their last axis."""
        moved, offset = outputs + shifts, self.offset.to(shifts)
        if self.limit is None or self.highest is None or self.nat is None:
            return moved.add_(offset)
        limit, highest, nat = (each.to(shifts) for each in (self.limit, self.highest, self.nat))
        excess = torch.relu(shifts - limit)
        moved = moved - excess + nat * (excess / nat).log1p()
        doubt = (shifts / self._lost(nat)).square().clamp_max(1)
        return (1 - doubt) * moved + doubt * moved.minimum(highest) + offset

    def _lost(self, nat: Tensor) -> Tensor:
        return LOST_NATS * nat if self.lost is None else self.lost.to(nat)


def moved(outputs: Tensor, shifts: Tensor, link: Link | None) -> Tensor:
    return outputs + shifts if link is None else link.moved(outputs, shifts)
