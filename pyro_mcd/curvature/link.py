"""How the curvature's shifts reach a prediction that is not linear in the outputs."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Link:
    """What a softmax or an exponential needs beside the shifts, each with a value for each output.

    Both are convex where they are small, so a symmetric shift would raise their mean. An
    exponential also makes a large shift up absurd, and any shift of a very low value invisible.

    Attributes:
        offset: what keeps the mean prediction over the training rows where it was without shifts.
        limit: for a logarithm, the shift up beyond which the value grows only in proportion. A
            value that is shifted twice as far also starts from no lower than the `typical` one.
        nat: the change of output that multiplies the value by e.
    """

    offset: Tensor
    limit: Tensor | None = None
    typical: Tensor | None = None
    nat: Tensor | None = None

    def moved(self, outputs: Tensor, shifts: Tensor) -> Tensor:
        """`outputs` + `shifts`, as amended. Both have the outputs along their last axis."""
        moved = (outputs + shifts).add_(self.offset.to(shifts))
        if self.limit is None or self.typical is None or self.nat is None:
            return moved
        limit, typical, nat = (each.to(shifts) for each in (self.limit, self.typical, self.nat))
        excess = torch.relu(shifts - limit)
        lift = torch.relu(typical - outputs) * (excess / limit).clamp_max(1)
        return moved - excess + nat * (excess / nat).log1p() + lift


def moved(outputs: Tensor, shifts: Tensor, link: Link | None) -> Tensor:
    return outputs + shifts if link is None else link.moved(outputs, shifts)
