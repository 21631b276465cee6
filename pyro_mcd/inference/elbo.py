"""The two terms of the ELBO of a Pyro model and guide.

This equals Pyro's `TraceMeanField_ELBO`. It keeps the terms apart, scores only what it needs,
and never reads a tensor's value, so it can be vectorised and traced.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import kl_divergence

from pyro_mcd._utils.notices import collected_notices
from pyro_mcd.family.drawing import draw, unwrap
from pyro_mcd.family.noise import Noise, TorchNoise
from pyro_mcd.family.summed_kl import can_be_summed, summed_kls
from pyro_mcd.guides.sites import POINT_PRIOR
from pyro_mcd.inference.per_example import LayerUse, UndrawnWeight

Message = dict[str, Any]


class ElboTerms(NamedTuple):
    """ELBO = log_likelihood − kl."""

    log_likelihood: Tensor
    kl: Tensor


def elbo_terms(
    model: Callable[..., Any],
    guide: Callable[..., Any],
    *args: Any,
    noise: Noise = TorchNoise(),  # noqa: B008  (it is immutable)
    per_example: Mapping[str, LayerUse] | None = None,
    example_noise: Noise | None = None,
) -> ElboTerms:
    """Run the guide, then the model. The sites in `per_example` are drawn for each example."""
    with _GuideRun(noise, example_noise or noise, per_example or {}) as guide_run:
        guide(*args)
    with _ModelRun(guide_run.sites) as model_run:
        model(*args)
    kls = model_run.kls + _kls(model_run.latents)
    for name, site in guide_run.sites.items():
        if not site["infer"].get("is_auxiliary"):
            raise ValueError(f"the guide samples {name!r}, which is not a site of the model")
        kls.append(_log_prob(site))
    return ElboTerms(_add(model_run.log_likelihoods), _add(kls))


class _GuideRun(Messenger):
    def __init__(
        self, noise: Noise, example_noise: Noise, per_example: Mapping[str, LayerUse]
    ) -> None:
        super().__init__()
        self.noise, self.example_noise, self.per_example = noise, example_noise, per_example
        self.sites: dict[str, Message] = {}

    def _process_message(self, message: Message) -> None:
        if message["type"] != "sample" or message["is_observed"]:
            return
        name, q = message["name"], message["fn"]
        self.sites[name] = message
        if name in self.per_example:
            use = self.per_example[name]
            message["value"] = UndrawnWeight(q, use, self.noise, self.example_noise)
        elif q.has_rsample and message["value"] is None:
            message["value"] = draw(q, self.noise)
        elif not (site_is_subsample(message) or q.has_rsample):
            raise ValueError(f"the guide's site {name!r} is not reparameterised")

    def _postprocess_message(self, message: Message) -> None:
        """Nothing to do, and the default spends time looking for a method."""


class _ModelRun(Messenger):
    """Replays the guide's sites, taking each out of `unmatched`, and scores the model."""

    def __init__(self, unmatched: dict[str, Message]) -> None:
        super().__init__()
        self.unmatched = unmatched
        self.log_likelihoods: list[Tensor] = []
        self.kls: list[Tensor] = []
        self.latents: list[tuple[Message, Any]] = []  # The guide's sites, with their priors.

    def _process_message(self, message: Message) -> None:
        if message["type"] != "sample":
            return
        if message["is_observed"]:
            if message["name"] == POINT_PRIOR:
                self.kls.append(-message["fn"].log_factor)
            else:
                self.log_likelihoods.append(_log_prob(message))
            return
        site = self.unmatched.pop(message["name"], None)
        if site is not None:
            message["value"] = site["value"]
        if site_is_subsample(message):
            return
        if site is None:
            raise ValueError(f"the guide does not sample the model's site {message['name']!r}")
        self.latents.append((site, message["fn"]))

    def _postprocess_message(self, message: Message) -> None:
        """Nothing to do, and the default spends time looking for a method."""


def kl_terms(distributions: Mapping[str, Any], priors: Mapping[str, Any]) -> list[Tensor]:
    """Terms that add up to the KL, outside Pyro. One with no closed form takes its own draw."""
    plain = {"value": None, "scale": 1.0, "mask": None}
    return _kls([({"name": n, "fn": q, **plain}, priors[n]) for n, q in distributions.items()])


def _kls(latents: Sequence[tuple[Message, Any]]) -> list[Tensor]:
    together, apart = [], []
    for site, prior in latents:
        is_plain = site["mask"] is None and isinstance(site["scale"], float) and site["scale"] == 1
        if is_plain and can_be_summed(site["fn"], prior):
            together.append((site["fn"], prior))
        else:
            apart.append(_total_kl(site, prior))
    return summed_kls(together) + apart


def _total_kl(site: Message, prior: Any) -> Tensor:
    """The guide's scale and mask apply to the whole of it, whether or not it is sampled."""
    q, value = site["fn"], site["value"]
    # Pyro's KL from a `Delta` leaves out its Jacobian term, so that one is sampled too.
    if not hasattr(q, "log_density"):
        with suppress(NotImplementedError), collected_notices():
            return _total(kl_divergence(q, prior), site)
    if isinstance(value, UndrawnWeight):
        value = draw(q, value.shared)
    value = q.rsample() if value is None else value
    return _total(_negative_entropy(site, value), site) - _total(prior.log_prob(value), site)


def _negative_entropy(site: Message, value: Tensor) -> Tensor:
    """A narrow mixture's sampled log q has a gradient that is nearly all noise."""
    q = site["fn"]
    with suppress(NotImplementedError):
        return -q.entropy() if hasattr(unwrap(q), "mask_entropy") else q.log_prob(value)
    raise ValueError(
        f"the guide's distribution for site {site['name']!r} needs a log_prob, or a KL from its "
        "prior that is registered with torch.distributions.register_kl"
    )


def _log_prob(site: Message) -> Tensor:
    return _total(site["fn"].log_prob(site["value"]), site)


def _total(term: Tensor, site: Message) -> Tensor:
    term = scale_and_mask(term, site["scale"], site["mask"])
    return term.sum() if term.dim() else term


def _add(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])
