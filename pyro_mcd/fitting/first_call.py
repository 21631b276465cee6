"""What the first call of a `Bayesian` module shows: its input layer, and where rows meet."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_leaves

from pyro_mcd._utils.global_state import all_seeded
from pyro_mcd.guides.auto import AutoFamily
from pyro_mcd.guides.dropout import AutoDropout
from pyro_mcd.guides.uses import CONVOLUTIONS, UseRecorder
from pyro_mcd.inference.layer_uses import PerExample, uses_in_trial
from pyro_mcd.inference.per_example import LayerUse
from pyro_mcd.models.call import Call
from pyro_mcd.models.layers import copied, shake, with_fixed_statistics
from pyro_mcd.models.network import RandomNetwork
from pyro_mcd.models.probe import REFUSALS, ROUNDING
from pyro_mcd.settings.building import site_rates

# A loss is tried on this many rows, under this many sets of weights.
LOSS_ROWS, LOSS_TRIALS = 6, 4


@contextmanager
def _spare(network: RandomNetwork, guide: AutoFamily) -> Iterator[tuple[Any, list[Tensor]]]:
    """A copy to try out, and weights for it. Nothing around the call sees the trial."""
    with torch.inference_mode(False):
        spare = copied(network, shared=network.parameters())
        spare.training = False  # So that it reports nothing. Its layers keep their modes.
        weights = guide.mean_weights(list(network.sites))
        weights = [weight.detach().contiguous().clone() for weight in weights]
        shake(weights)  # A layer that starts at zero would hide what comes before it.
        device, uncounted = weights[0].device, saved_tensors_hooks(Tensor.detach, lambda t: t)
        with all_seeded(0, device), torch.autocast(device.type, enabled=False), uncounted:
            yield spare, weights


def move_input_rate(network: RandomNetwork, guide: AutoFamily, call: Call, drop_rate: Any) -> None:
    """From the layer that is declared first, which had it until now, to the one that runs first."""
    first, families = _first_matrix(network, guide, call), guide.families()
    with network.weights.bound_to(list(network.initial_weights())):
        guessed, right = (site_rates(drop_rate, network, each) for each in (None, first))
    for site, rate in right.items():
        family, old = families[site], guessed[site]
        if rate == old:
            continue
        if guide.learns_drop_rate or (held := family._buffers.get("drop_rate")) is None:
            raise ValueError(
                "the layer that runs first is not the first that the network declares, so a "
                f"learned rate must be given for each: pass drop_rate={right}"
            )
        if (held == old).all():  # Any other has come from a checkpoint.
            held.data.fill_(rate)
            if isinstance(guide, AutoDropout):
                family.get_parameter("loc").data *= (1 - old) / (1 - rate)


def _first_matrix(network: RandomNetwork, guide: AutoFamily, call: Call) -> tuple[str, bool] | None:
    """The name of the one that the network uses first, and whether it convolves."""
    recorder = UseRecorder()
    with _spare(network, guide) as (spare, weights), spare.using(weights):
        for name, parameter in spare.net.named_parameters():
            if parameter.dim() > 1:
                recorder.watch(name, parameter)
        # A real fault raises again in the call itself.
        with suppress(*REFUSALS), torch.no_grad(), with_fixed_statistics(spare), recorder:
            call.made_to(spare.net)
    reads = ((name, use) for name, uses in recorder.uses.items() for use in uses)
    found = (
        (name, use.function in CONVOLUTIONS) for name, use in reads if _has_numbers(use.output)
    )
    return next(found, None)


def _has_numbers(output: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(output))


def uses_in_call(
    network: RandomNetwork, guide: AutoFamily, call: Call, asked: PerExample
) -> dict[str, LayerUse]:
    """The sites that each row may draw for itself.

    All the call's rows are tried, since a few nodes of a graph may have no edge between them.
    """
    if call.rows < 2:
        return {}
    with _spare(network, guide) as (spare, weights):

        def outputs(weights: list[Tensor], rows: Sequence[int]) -> list[Any]:
            with spare.using(weights):
                return tree_leaves(call.made_to(spare.net, [row % call.rows for row in rows]))

        try:
            with torch.no_grad(), with_fixed_statistics(spare):
                losses = _sums_over_rows(outputs, weights)
        except REFUSALS:  # It cannot take some rows alone.
            return {}

        def others(weights: list[Tensor], rows: Sequence[int]) -> list[Any]:
            return [each for i, each in enumerate(outputs(weights, rows)) if i not in losses]

        differentiated, rows = any(t.requires_grad for t in call.tensors), max(3, call.rows)
        return uses_in_trial(
            spare.net, guide.families(), weights, others, differentiated, rows, asked
        )


def _sums_over_rows(outputs: Callable[..., list[Any]], weights: list[Tensor]) -> list[int]:
    """The places of the scalar outputs that are weighted sums over the rows, as most losses are.

    Whatever the network's weights, such a one is the same mix of its values on two parts of them.
    """
    rows = range(LOSS_ROWS)
    first = enumerate(outputs(weights, rows))
    if not (places := [i for i, each in first if isinstance(each, Tensor) and not each.dim()]):
        return []
    values = []
    for _ in range(LOSS_TRIALS):
        moved = [w + torch.randn_like(w) * w.square().mean().sqrt() for w in weights]
        found = (outputs(moved, some) for some in (rows[::2], rows[1::2], rows))
        values.append([[float(leaves[i]) for i in places] for leaves in found])
    # A part whose labels are all ignored has a mean of NaN, and no weight.
    table = torch.tensor(values, dtype=torch.float64).nan_to_num(0).permute(2, 0, 1)
    parts, whole = table[..., :2], table[..., 2:]
    errors = (parts @ parts.pinverse() @ whole - whole).abs().amax((1, 2))
    limits = ROUNDING * whole.abs().amax((1, 2))
    return [place for place, fits in zip(places, errors <= limits, strict=True) if fits]
