"""Which of a network's own dropout calls amount to dropping the rows of one of its weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pyro_mcd.guides.uses import Rows
from pyro_mcd.models.batch import Batch, floats_as, parts
from pyro_mcd.models.bindings import Bindings
from pyro_mcd.models.frozen import ReadAs, shareable, spare_of
from pyro_mcd.models.layers import with_fixed_statistics
from pyro_mcd.models.running import CHANNEL_DROPOUTS, DropoutOff, run_network

# The weight that a mask reaches is one of the next few to be read.
_CANDIDATES = 3
_TOLERANCE = 1e-9


class _Call(NamedTuple):
    function: str
    rate: float
    mask_shape: tuple[int, ...] | None
    layer: str
    reads_before: int


@dataclass(frozen=True)
class OwnDropout:
    """The rate that it gives each site, the places of those calls, and the names of the others."""

    rates: dict[str, float]
    matched: tuple[int, ...]
    unmatched: list[str]


class _Watcher(DropoutOff):
    """Lists the dropout calls, and gives the `masked`-th of them one mask for all examples."""

    def __init__(self, masked: int = -1, mask: Tensor | None = None) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.running: list[str] = []
        self.finished: list[str] = []
        self._masked, self._mask = masked, mask

    def instead(self, function: str, rate: float, input: Tensor | None) -> Tensor | None:
        shape = None
        if input is not None and function == "dropout":
            shape = tuple(input.shape[1:])
        elif input is not None and function in CHANNEL_DROPOUTS:
            shape = (input.shape[1], *[1] * (input.dim() - 2))
        layer = self.running[-1] if self.running else ""
        self.calls.append(_Call(function, rate, shape, layer, len(self.finished)))
        if len(self.calls) - 1 == self._masked and input is not None and self._mask is not None:
            return input * self._mask.reshape(shape or ())
        return input


def find_own_dropout(net: nn.Module, rows: Mapping[str, Rows], x: Batch) -> OwnDropout:
    """A call matches a site if masking either one gives the same outputs, in float64."""
    with spare_of(net, dict(net.named_parameters())) as spare:
        shared = {id(p): p for p in shareable(spare).values() if p.is_floating_point()}
        spare.to(parts(x)[0].device)
        spare._apply(lambda t: t.double() if t.is_floating_point() and id(t) not in shared else t)
        with ReadAs(shared.values(), Tensor.double):
            return _found(spare.train(), rows, floats_as(x, torch.float64))


def _found(net: nn.Module, rows: Mapping[str, Rows], x: Batch) -> OwnDropout:
    with torch.no_grad(), with_fixed_statistics(net):
        watcher, plain = _watch(net, x)
        sites = [f"net.{path}.weight".replace("..", ".") for path in watcher.finished]
        kept: dict[str, float] = {}
        matched, unmatched = [], []
        for number, call in enumerate(watcher.calls):
            later = [site for site in sites[call.reads_before :] if rows.get(site, Rows()).dims]
            site = _matching_site(
                net, x, number, call, {s: rows[s] for s in later[:_CANDIDATES]}, plain
            )
            if site is None:
                unmatched.append(f"{call.function} in {call.layer or 'net'!r}")
            else:
                kept[site] = kept.get(site, 1.0) * (1 - call.rate)
                matched.append(number)
    return OwnDropout(
        {site: round(1 - keep, 12) for site, keep in kept.items()}, tuple(matched), unmatched
    )


def _watch(net: nn.Module, x: Batch) -> tuple[_Watcher, Tensor]:
    watcher, hooks = _Watcher(), []
    for path, layer in net.named_modules():
        hooks += [
            layer.register_forward_pre_hook(lambda *_, path=path: watcher.running.append(path)),
            layer.register_forward_hook(lambda *_: watcher.finished.append(watcher.running.pop())),
        ]
    try:
        with watcher:
            return watcher, run_network(net, x)
    finally:
        for hook in hooks:
            hook.remove()


def _matching_site(
    net: nn.Module, x: Batch, number: int, call: _Call, sites: dict[str, Rows], plain: Tensor
) -> str | None:
    if call.mask_shape is None:
        return None
    units = math.prod(call.mask_shape)
    ones = plain.new_ones(units)
    weights = {site: net.get_parameter(site.removeprefix("net.")) for site in sites}
    if all(_over_rows(ones, weights[s], sites[s]) is None for s in sites):
        return None
    uniform = torch.rand(2, units, generator=torch.Generator().manual_seed(0)).to(plain)
    # Every kept unit gets a factor of its own, so that no other arrangement can pass.
    mask = (uniform[0] > 0.3) * (1.5 + uniform[1])
    with _Watcher(number, mask):
        masked = run_network(net, x)
    if _agree(masked, plain):
        return None
    for site, weight in weights.items():
        by_row = _over_rows(mask, weight, sites[site])
        if by_row is not None:
            with Bindings(net, [weight]).bound_to([weight * by_row]), DropoutOff():
                if _agree(run_network(net, x), masked):
                    return site
    return None


def _over_rows(mask: Tensor, weight: Tensor, rows: Rows) -> Tensor | None:
    """One factor per row, shaped to broadcast with the weight, if their numbers agree."""
    shape = [1 if dim in rows.dims else n for dim, n in enumerate(weight.shape, -weight.dim())]
    axis = rows.dims[0]
    shape[axis] = rows.groups
    if math.prod(shape) != len(mask):
        return None
    return mask.reshape(shape).repeat_interleave(weight.shape[axis] // rows.groups, axis)


def _agree(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).abs().max() <= _TOLERANCE * second.abs().max())
