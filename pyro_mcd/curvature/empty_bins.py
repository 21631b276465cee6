"""Keeping the built-in network's curvature open to stretches of an input that have no rows.

Training closes the gate of a bin that holds no rows, since nothing pays for it. That also takes
the weights behind it out of J, and a row in such a bin would pass for one of the nearest rows.
"""

from collections.abc import Iterable

import torch

from pyro_mcd._utils.plain import Tensors
from pyro_mcd.curvature.jacobian import Jacobian
from pyro_mcd.data.dataset import Examples
from pyro_mcd.models.batch import parts
from pyro_mcd.models.bnn import as_network
from pyro_mcd.models.mlp import MLP, Bins

# A bin is empty if it has under this part of an even share of the rows.
EMPTY = 0.1
# Its gate counts as at least this. A gate under the second number would overflow float32.
OPEN_GATE, LEAST_GATE = 0.5, 1e-20


def opening_factors(jacobian: Jacobian, batches: Iterable[Examples]) -> Tensors:
    """By site, the factors on the prior's spread that make up for such gates, if there are any."""
    net = as_network(jacobian.model, "curvature").net
    if not (isinstance(net, MLP) and net.gate and isinstance(bins := net[0], Bins)):
        return {}
    shares = bins.shares(torch.cat([parts(jacobian.prepared(batch.x))[0] for batch in batches]))
    is_empty = shares.flatten() < EMPTY / net.bins
    (_, gate), (site, _), *_ = jacobian.sites.centre.items()
    ramps = gate[-len(is_empty) :].double().abs().clamp_min(LEAST_GATE)
    factors = (OPEN_GATE / ramps).clamp_min(1).where(is_empty, 1)
    return {site: torch.cat([factors.new_ones(len(shares)), factors])}
