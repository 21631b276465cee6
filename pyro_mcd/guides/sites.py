"""What a guide needs to know of each latent site, found by running the model once."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.distributions.torch_distribution import MaskedDistribution
from pyro.ops.tensor_utils import periodic_repeat
from pyro.poutine.block_messenger import BlockMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn
from torch.distributions import Transform, biject_to, constraints

from pyro_mcd._utils.checks import check_choice
from pyro_mcd._utils.notices import notify
from pyro_mcd.family.drawing import innermost, unwrap
from pyro_mcd.guides.roles import ROLES, FlowRecorder, SiteRole
from pyro_mcd.guides.starts import random_initial, typical_value, vague_multipliers
from pyro_mcd.guides.uses import Rows, layer_rows

Message = dict[str, Any]
Initialiser = Callable[[Message], Tensor | None]

# The factor that holds the log prior of a network's weights that train as points.
POINT_PRIOR = "point_prior"


@dataclass(frozen=True)
class Plate:
    name: str
    dim: int
    size: int
    batch_size: int
    model_picks_rows: bool


@dataclass(frozen=True)
class Site:
    """One random parameter of a model, as a `Family` or a prior's function is given it.

    Attributes:
        name: its name in the model, such as "net.0.weight".
        start: its first values, on the unconstrained scale. They also give its shape and type.
        role: "weight", "bias" or "latent".

    Examples:
        >>> import pyro_mcd as mcd
        >>> import torch
        >>> weight, bias = mcd.BNN(torch.nn.Linear(3, 2)).latent_sites()
        >>> weight.name, weight.start.shape, weight.row_dim, weight.row_shape
        ('net.weight', torch.Size([2, 3]), -2, (1, 3))
    """

    name: str
    start: Tensor = field(repr=False)
    event_dims: int
    rows: Rows = Rows()  # noqa: RUF009  (it is immutable)
    transform: Transform | None = None
    plates: tuple[Plate, ...] = ()
    scaled_by_model: bool = False
    role: SiteRole = "weight"
    # Whether it is a weight that no other weight comes before.
    reads_inputs: bool = False
    has_gaussian_prior: bool = False
    # Where each of its values must lie, on the scale of `start`, if not anywhere.
    support: Any = None

    @property
    def row_dim(self) -> int | tuple[int, ...] | None:
        """The axis along which a row extends, which is all the weights that leave one input.

        A convolution's rows extend along several axes, which come as a tuple. A bias has None.
        """
        dims = self.rows.dims
        return dims[0] if len(dims) == 1 else dims or None

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one number for each row, which broadcasts with the site."""
        sizes = enumerate(self.start.shape, -self.start.dim())
        return tuple(1 if dim in self.rows.dims else size for dim, size in sizes)

    @property
    def subsampled(self) -> bool:
        return any(plate.batch_size < plate.size for plate in self.plates)

    @property
    def is_bound(self) -> bool:
        """Whether it can only be a latent variable, whatever the model does with it."""
        return self.transform is not None or self.subsampled


def find_sites(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    initialiser: Initialiser | None = None,
    *,
    every_layer: bool | None = None,
) -> list[Site]:
    """Run `model` unseen by any outer handler, and describe its latent sites in order.

    With `every_layer`, a linear layer holds weights even if it has no hidden units beside it.
    By default it does so only in a model that has no other weights for a guide to drop.
    """
    recorder = FlowRecorder()
    with poutine.block(), torch.inference_mode(False), torch.enable_grad():
        with recorder, poutine.trace() as tracer, _TypicalValues(recorder, initialiser) as typical:
            model(*args, **kwargs)
        nodes = tracer.trace.nodes
        samples = [
            message
            for message in nodes.values()
            if message["type"] == "sample"
            and not (site_is_subsample(message) or is_computed(message))
        ]
        latents = [message for message in samples if not message["is_observed"]]
        if len(latents) == len(samples) and not _is_blocked(model):
            latents = _without_responses(latents)
        else:
            observed = [message["name"] for message in samples if message["is_observed"]]
            for name in vague_multipliers(partial(model, *args, **kwargs), latents, observed):
                if name not in typical.given:
                    nodes[name]["value"] = torch.ones_like(nodes[name]["value"])
    attributes = _sampled_attributes(model)
    plated = {m["name"]: m["fn"].event_dim for m in latents if _plates(m, nodes)}
    bound = [m["name"] for m in latents if innermost(m["fn"].support) is not constraints.real]
    # What a block hides may be the layers beside those that it shows.
    roles = recorder.roles(plated, bound, bool(every_layer) or _is_blocked(model))
    if every_layer is None and all(roles.get(m["name"]) != "weight" for m in latents):
        roles = recorder.roles(plated, bound, every_layer=True)
    weights, sites = {name for name, role in roles.items() if role == "weight"}, []
    for message in latents:
        name = message["name"]
        site = _describe(message, nodes, layer_rows(recorder.uses[name]), name in typical.given)
        role = message["infer"].get("role", "latent" if site.is_bound else roles[name])
        check_choice(f"the role of site {name!r}", role, ROLES)
        site = replace(site, role=role, reads_inputs=not recorder.reads(name) & weights)
        if site.subsampled and (site.name in attributes or site.event_dims > 1):
            raise ValueError(
                f"the matrix or attribute {site.name!r} is read inside a subsampled plate, "
                "which gives each row its own copy and scales its prior. "
                "Read it before entering the plate."
            )
        sites.append(site)
    return sites


def is_computed(site: Message) -> bool:
    """Whether `pyro.deterministic` or a reparameteriser left it. It looks observed, but is not."""
    fn = unwrap(site["fn"])
    return bool(site["infer"].get("_deterministic")) or (
        isinstance(fn, MaskedDistribution) and fn._mask is False and isinstance(fn.base_dist, Delta)
    )


def _is_blocked(model: Any) -> bool:
    """Whether it is `poutine.block` of a model, which may hide the observations too."""
    return isinstance(model, partial) and any(isinstance(a, BlockMessenger) for a in model.args)


def given_value(initialiser: Initialiser, message: Message) -> Tensor | None:
    with torch.no_grad():
        value = initialiser(message)
    if value is None:
        return None
    prior, value = message["fn"], torch.as_tensor(value)
    try:
        value = value.expand(prior.shape())
    except RuntimeError as error:
        raise ValueError(
            f"init_loc_fn gave site {message['name']!r} the shape {tuple(value.shape)}, "
            f"but it has {tuple(prior.shape())}"
        ) from error
    if not prior.support.check(value).all():
        raise ValueError(f"init_loc_fn gave site {message['name']!r} a value outside its support")
    return value.clone() if value.is_floating_point() else value.to(torch.get_default_dtype())


class _TypicalValues(Messenger):
    """Gives each latent a value near its prior's median, as a leaf whose uses are recorded."""

    def __init__(self, recorder: FlowRecorder, initialiser: Initialiser | None) -> None:
        super().__init__()
        self.recorder, self.initialiser = recorder, initialiser
        self.given: set[str] = set()

    def _process_message(self, message: Message) -> None:
        if message["type"] != "sample" or message["is_observed"] or site_is_subsample(message):
            return
        prior = message["fn"]
        if prior.support.is_discrete:
            return
        if self.initialiser and (value := given_value(self.initialiser, message)) is not None:
            self.given.add(message["name"])
        else:
            value = typical_value(prior, _transform(prior.support))
        message["value"] = value.detach().requires_grad_()
        plated = any(frame.vectorized for frame in message["cond_indep_stack"])
        self.recorder.watch(message["name"], message["value"], plated)


def _without_responses(latents: list[Message]) -> list[Message]:
    """Drop the sites that are latent only because the model was called without its data.

    Those depend on other latents, and nothing depends on them.
    """
    values = {m["name"]: m["value"] for m in latents if m["value"].requires_grad}
    children, parents = set(), set()
    for message in latents:
        log_prob = message["fn"].log_prob(message["value"].detach()).sum()
        if values and log_prob.requires_grad:
            gradients = torch.autograd.grad(
                log_prob, list(values.values()), allow_unused=True, retain_graph=True
            )
            used = {name for name, g in zip(values, gradients, strict=True) if g is not None}
            parents |= used
            children |= {message["name"]} if used else set()
    if responses := sorted(children - parents):
        notify(
            f"The model observes nothing in this call, so the guide takes {responses} for its "
            "data and leaves them out. If that is wrong, call the guide first with the data."
        )
    return [message for message in latents if message["name"] not in responses]


def _describe(
    message: Message, nodes: Mapping[str, Message], as_layer: Rows | None, is_given: bool
) -> Site:
    name, prior, value = message["name"], message["fn"], message["value"].detach()
    if prior.support.is_discrete:
        raise ValueError(f"site {name!r} is discrete; these guides need continuous latent sites")
    plates = _plates(message, nodes)
    transform = _transform(prior.support)
    rows = Rows()
    if transform is not None:
        initial = transform.inv(value)
        if initial.requires_grad:
            raise ValueError(
                f"the support of site {name!r} depends on another site or parameter; "
                "sample it on a fixed interval and rescale it"
            )
    else:
        if value.dim() > 1:
            rows = as_layer or Rows((-1,))
        initial = value if is_given else random_initial(prior, value, rows.dims)
    event_dims = prior.event_dim + initial.dim() - value.dim()
    for plate in plates:
        initial = periodic_repeat(initial, plate.size, plate.dim - event_dims)
    plate_scale = math.prod(plate.size / plate.batch_size for plate in plates)
    scaled = not torch.as_tensor(message["scale"] / plate_scale).sub(1).abs().lt(1e-6).all()
    return Site(name, initial.contiguous(), event_dims, rows, transform, plates, scaled)


def _plates(message: Message, nodes: Mapping[str, Message]) -> tuple[Plate, ...]:
    plates = []
    for frame in message["cond_indep_stack"]:
        size = frame.full_size or frame.size
        if not frame.vectorized:
            if frame.size < size:
                raise ValueError(f"the sequential plate {frame.name!r} cannot be subsampled")
        elif size < 0:
            size = message["fn"].batch_shape[frame.dim]
            plates.append(Plate(frame.name, frame.dim, size, size, False))
        else:
            picks = frame.size < size and nodes[frame.name]["fn"].subsample_size is None
            plates.append(Plate(frame.name, frame.dim, size, frame.size, picks))
    return tuple(plates)


def _transform(support: Any) -> Transform | None:
    """The map from real numbers onto `support`, or None if it is the real numbers."""
    return None if innermost(support) is constraints.real else biject_to(support)


def _sampled_attributes(model: Callable[..., Any]) -> set[str]:
    """The site names of a `PyroModule`'s `PyroSample` attributes, which are drawn lazily."""
    module = getattr(model, "__self__", model)
    if not isinstance(module, nn.Module):
        return set()
    return {
        part._pyro_get_fullname(name)  # type: ignore[operator]
        for part in module.modules()
        for name in vars(part).get("_pyro_samples", ())
    }
