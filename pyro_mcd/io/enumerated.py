"""Log-likelihoods with a model's enumerated sites summed out."""

from collections.abc import Callable
from typing import Any

import torch
from pyro import poutine
from pyro.ops import packed
from pyro.ops.contract import einsum
from torch import Tensor

from pyro_mcd._utils.plain import Tensors
from pyro_mcd.models.hand_written.precision import in_float64
from pyro_mcd.models.hand_written.terms import is_evidence

# A term is held to this far below its best value, so that its probability does not underflow.
DEEPEST = 300


@torch.enable_grad()
def summed_out(run: Callable[[], Any], depth: int) -> Tensors:
    """log p(y | the other observations), at each observed site that depends on enumerated ones.

    For a mixture that is the row's own marginal. Its inverse is the mean of 1 / p(y | z) over the
    posterior of z, which is the gradient of the whole marginal with respect to log p(y | z). Sites
    of one row that share their z count as one, and the first of them gets their joint term.
    """
    trace = poutine.trace(poutine.enum(run, first_available_dim=-1 - depth)).get_trace()
    trace = poutine.util.prune_subsample_sites(trace)
    with in_float64():
        trace.compute_log_prob()
    trace.pack_tensors()
    plates = set(trace.plate_to_symbol.values())
    sites = {name: site for name, site in trace.nodes.items() if site["type"] == "sample"}
    dims = {name: set(site["packed"]["log_prob"]._pyro_dims) for name, site in sites.items()}
    terms = {name: sites[name]["log_prob"].detach() for name in sites if dims[name] - plates}
    evidence, found = [name for name in terms if is_evidence(sites[name])], {}
    for name in evidence:
        if (first := next(other for other in evidence if dims[other] == dims[name])) != name:
            terms[first] = terms[first] + terms.pop(name)
            found[name] = torch.zeros(())
    if not (scored := [name for name in evidence if name in terms]):
        return {}
    for name in scored:
        best = terms[name].amax(tuple(range(terms[name].dim() - depth)), keepdim=True)
        terms[name] = terms[name].maximum(best - DEEPEST).requires_grad_()
    factors = [packed.pack(term, sites[n]["infer"]["_dim_to_symbol"]) for n, term in terms.items()]
    (total,) = einsum(
        ",".join(factor._pyro_dims for factor in factors) + "->",
        *factors,
        plates="".join(plates),
        backend="pyro.ops.einsum.torch_log",
        modulo_total=True,
    )
    shares = torch.autograd.grad(total, [terms[name] for name in scored])
    for name, share in zip(scored, shares, strict=True):
        found[name] = -_over_choices(share.log() - terms[name].detach(), depth)
    return found


def _over_choices(logs: Tensor, depth: int) -> Tensor:
    return logs.logsumexp(tuple(range(logs.dim() - depth)))
