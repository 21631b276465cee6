"""The effect handlers under which a hand-written model runs."""

import copy
import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution, biject_to

from pyro_mcd.guides.sites import Message
from pyro_mcd.models.hand_written.terms import Term
from pyro_mcd.models.log_likelihood import masked


class ObservedOnly(Messenger):
    """Leaves out of the density what a mask hides, whatever stands in its place.

    `site` is the one that observes y. With `masks_missing`, NaN there is masked too.
    """

    def __init__(self, site: str, masks_missing: bool) -> None:
        super().__init__()
        self.site, self.masks_missing = site, masks_missing
        self._previous: Message = {}

    def _pyro_sample(self, message: Message) -> None:
        previous, self._previous = self._previous, message
        name, fn = message["name"], message["fn"]
        if not Distribution._validate_args:
            fn = message["fn"] = _unchecked(fn)
        if name.endswith("_unobserved") and previous.get("name") == name[:-10] + "observed":
            self._integrate_out(message, previous)
        elif name == self.site and message["is_observed"]:
            term = Term.of(message)
            if term.mask is None and not self.masks_missing:
                return
            observed = term.is_observed & ~term.value.isnan()
            events = len(term.distribution.event_shape)
            distribution = term.distribution.expand(term.shape)
            whole = observed.flatten(-events).all(-1) if events else observed
            message["value"] = masked(distribution, term.value, observed)[1]
            message["fn"] = distribution.mask(whole).to_event(len(fn.event_shape) - events)

    @staticmethod
    def _integrate_out(message: Message, observed: Message) -> None:
        """`obs_mask` makes the hidden elements latent. NaN shows up whatever depends on them."""
        fn, given = message["fn"], observed["value"]
        if observed["is_observed"]:
            value = torch.full(fn.shape(), math.nan, device=given.device)
        else:
            value = fn.sample()
        message.update(value=value, is_observed=True, done=True, stop=True)


def _unchecked(fn: Any) -> Any:
    """A prior that was made earlier still checks its values, which no fast step can do."""
    inner = vars(fn).get("base_dist")
    base = None if inner is None else _unchecked(inner)
    if base is not inner or vars(fn).get("_validate_args"):
        fn = copy.copy(fn)
        vars(fn).update({"_validate_args": False} | ({} if base is None else {"base_dist": base}))
    return fn


class AnyValues(Messenger):
    """Lets a model run whose priors are improper, and cannot be drawn from."""

    def _pyro_sample(self, message: Message) -> None:
        if message["value"] is None and not site_is_subsample(message):
            try:
                message["value"] = message["fn"](*message["args"], **message["kwargs"])
            except NotImplementedError:
                transform = biject_to(message["fn"].support)
                shape = transform.inverse_shape(message["fn"].shape())
                message["value"] = transform(torch.zeros(shape))


class Weighting(Messenger):
    def __init__(self, sites: Collection[str], weight: Tensor | float) -> None:
        super().__init__()
        self.sites, self.weight = sites, weight

    def _pyro_sample(self, message: Message) -> None:
        if message["name"] in self.sites:
            message["scale"] = message["scale"] * self.weight


class Conditioned(Messenger):
    """Gives the latent sites these `values`, keeps all the `sites`, and stops at the `last`."""

    class _ReachedError(Exception):
        pass

    def __init__(self, values: Mapping[str, Tensor], last: Collection[str] = ()) -> None:
        super().__init__()
        self.values, self.last = values, last
        self.sites: dict[str, Message] = {}

    def __exit__(self, kind: type | None, *rest: object) -> bool:
        super().__exit__(kind, *rest)
        return kind is self._ReachedError

    def _pyro_sample(self, message: Message) -> None:
        name = message["name"]
        if site_is_subsample(message):
            return
        self.sites[name] = message
        if name in self.last:
            raise self._ReachedError
        if (value := self.values.get(name)) is None:
            return
        if (shape := message["fn"].shape()) != value.shape:
            raise ValueError(
                f"the latent site {name!r} has the shape {tuple(shape)} for some rows and "
                f"{tuple(value.shape)} for others. A latent variable for each row says nothing of "
                "new rows: integrate it out, or train by Pyro's SVI and use from_svi. If the size "
                "is a number of groups, write it as a constant."
            )
        message["value"] = value
