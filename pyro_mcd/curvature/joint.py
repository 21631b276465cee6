"""A hand-written model's log joint density, and its derivatives in unconstrained space."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from pyro_mcd.curvature.sites import CoveredSites
from pyro_mcd.data.dataset import Dataset, Examples
from pyro_mcd.models.batch import each, parts, to_device
from pyro_mcd.models.hand_written.model import HandWritten, constrained

ROWS_AT_ONCE, VECTORS_AT_ONCE = 4096, 64
# With no hidden units, a row takes about as much memory as its inputs do.
INPUTS_AT_ONCE = 2**16


class LogJoint:
    """Over all of `data`, as a sum over `batches`. Each has its share of the prior."""

    def __init__(self, model: HandWritten, data: Dataset) -> None:
        self.model, self.data = model, data

    def batches(self) -> Iterator[Examples]:
        data, device = self.data, self.model.device
        whole = [Examples(data.x, data.y, data.weights)]
        for x, y, weights in data.batches(0) if data.epochs else whole:
            # Copies, since no derivative can be taken through a tensor from inference mode.
            placed = Examples(
                each(torch.clone, to_device(x, device)), y.to(device, copy=True), weights
            )
            inputs = sum(part[0].numel() for part in parts(x))
            most = max(ROWS_AT_ONCE, self.model.holds_no_network * INPUTS_AT_ONCE // inputs)
            size = most if self.model.signature.takes_batches else len(y)
            yield from (placed.take(slice(at, at + size)) for at in range(0, len(y), size))

    def downhill(self, sites: CoveredSites, move: Any, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient of −log p, and its Hessian times `vectors`, this far from the centre."""

        def negative(batch: Examples, flat: Tensor) -> Tensor:
            return -torch.add(*self.terms(sites.named(flat), batch))

        point = ((centre := flattened(sites.weights)) + move).to(centre)
        found = (derivatives(partial(negative, b), point, vectors)[1:] for b in self.batches())
        return reduce(lambda total, new: (total[0] + new[0], total[1] + new[1]), found)

    def terms(
        self, free: Mapping[str, Tensor], batch: Examples, jacobian: bool = True
    ) -> tuple[Tensor, Tensor]:
        """That of the site which observes y, and all the rest, at these unconstrained values.

        Without the transforms' `jacobian`, its mode is that of the constrained values.
        """
        model, (x, y, weights) = self.model, batch
        values = {name: constrained(site, free[name]) for name, site in model.sites.items()}
        sites = model.run(values, x, y)
        observed, others = model.row_terms(sites)
        by_row = torch.stack([observed.log_probs().reshape(len(y), -1).sum(1), others]).double()
        by_row = by_row if weights is None else by_row * weights.to(by_row)
        own, rest = by_row.sum(1) / model.temperature
        prior = model.prior_terms(sites)
        for name, transform in model.transforms().items():
            if jacobian and transform is not None:
                prior = prior + transform.log_abs_det_jacobian(free[name], values[name]).sum()
        rows = len(y) if weights is None else float(weights.sum())
        return own, rest + prior * rows / self.data.total_weight


@torch.enable_grad()
def derivatives(
    function: Callable[[Tensor], Tensor], point: Tensor, vectors: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The value, the gradient, and the Hessian times each row of `vectors`, in float64."""
    point = point.detach().requires_grad_()
    value = function(point) + 0 * point.square().sum()  # So that both derivatives always exist.
    (gradient,) = torch.autograd.grad(value, point, create_graph=vectors is not None)

    def times(rows: Tensor) -> Tensor:
        with suppress(RuntimeError):  # Not every operation can be batched.
            return torch.autograd.grad(gradient, point, rows, True, is_grads_batched=True)[0]
        return torch.stack([torch.autograd.grad(gradient, point, row, True)[0] for row in rows])

    blocks = [] if vectors is None else vectors.to(point).split(VECTORS_AT_ONCE)
    products = torch.cat([times(rows) for rows in blocks]) if blocks else point.new_empty(0)
    return value.detach(), gradient.detach().double(), products.double()


def flattened(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
