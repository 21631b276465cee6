"""The settings of a fit: what is fitted. A search chooses those that are left unset."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from numbers import Integral
from typing import Any, Literal, Self

from pyro.infer import (
    ELBO,
    JitTrace_ELBO,
    JitTraceEnum_ELBO,
    JitTraceGraph_ELBO,
    JitTraceMeanField_ELBO,
)
from torch import nn
from torch.distributions import Distribution

from pyro_mcd._utils.checks import (
    check_choice,
    check_count,
    check_positive,
    check_rate,
    check_share,
)
from pyro_mcd._utils.names import name_of
from pyro_mcd._utils.plain import plain
from pyro_mcd.curvature.structure import STRUCTURES
from pyro_mcd.data.dense import TargetOptions
from pyro_mcd.guides.named import (
    GUIDES,
    SAMPLERS,
    GuideTraits,
    guide_names,
    is_estimator,
    split_name,
    traits_of,
)
from pyro_mcd.inference.schedule import Schedule
from pyro_mcd.likelihoods.base import Kind, Likelihood, as_likelihood
from pyro_mcd.likelihoods.named import LIKELIHOODS
from pyro_mcd.models.layout import IGNORED
from pyro_mcd.models.mlp import ACTIVATIONS
from pyro_mcd.models.network import Lengthscale
from pyro_mcd.models.own_prior import Prior, check_prior
from pyro_mcd.models.roles import Layers
from pyro_mcd.settings.keywords import check_keywords, keyword, one_of

Guide = str | Callable[..., Any]
DropRate = float | tuple[float, float] | Mapping[str, float]


FEWEST_SAMPLES = 4
_NETWORKS, _ALL = ("svi", *SAMPLERS), ("svi", *SAMPLERS, "gp")
# What a hand-written model says for itself, or has no use for.
_NOT_WITH_MODEL = (
    *("net", "layers", "hidden", "activation", "gate", "bins"),
    *("likelihood", "noise_scale", "lengthscale", "prior", "curvature_prior", "curvature_doubt"),
    *("class_axis", "ignore_index"),
)


_GAUSSIAN_PRIOR = "lengthscale", "gate"
OF_CURVATURE = "curvature_prior", "curvature_scale", "curvature_doubt"


def _check_net(name: str, net: Any) -> None:
    if not isinstance(net, nn.Module):
        raise TypeError(f"net must be a torch.nn.Module, got {type(net).__name__}")


def _check_model(name: str, model: Any) -> None:
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"model must be a function or module, called as model(x, y), got {model!r}")


def _check_integer(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r}")


def _check_layers(name: str, layers: Any) -> None:
    if isinstance(layers, Mapping):
        raise TypeError("layers takes 'all', 'last', or a list of names and types")


def _check_guide(name: str, guide: Any) -> None:
    if isinstance(guide, nn.Module):
        raise TypeError("guide must be a name, a class, or a function from a model to a new guide")
    if is_estimator(guide) and isinstance(guide, type):
        raise TypeError(f"an estimator must be an instance, as in {guide.__name__}()")
    if not (callable(guide) or is_estimator(guide)):
        check_choice(name, guide, guide_names())


_JIT_LOSSES = JitTrace_ELBO, JitTraceEnum_ELBO, JitTraceGraph_ELBO, JitTraceMeanField_ELBO


def _check_loss(name: str, loss: Any) -> None:
    if not isinstance(loss, ELBO):
        raise TypeError(f"loss must be an instance of Pyro's ELBO, as in RenyiELBO(), got {loss!r}")
    if isinstance(loss, _JIT_LOSSES):
        raise TypeError("a Jit loss needs Pyro's global parameters, so give the one without Jit")


def _check_rates(name: str, rates: Any) -> None:
    if isinstance(rates, Mapping):
        rates = rates.values()
    elif not isinstance(rates, tuple | list):
        rates = [rates]
    elif len(rates) != 2:
        raise ValueError(f"drop_rate as a pair is (input, hidden), got {rates!r}")
    for rate in rates:
        check_rate(name, rate)


def _check_lengthscale(name: str, lengthscale: Any) -> None:
    if isinstance(lengthscale, str):
        check_choice("a lengthscale that is not a number", lengthscale, ["learned"])
    elif not isinstance(lengthscale, Mapping):
        check_positive(name, lengthscale)


def _check_curvature_prior(name: str, prior: Any) -> None:
    if isinstance(prior, str):
        check_choice(f"a {name} that is not a number", prior, ["evidence", "lengthscale", "auto"])
    else:
        check_positive(name, prior)


@dataclass(frozen=True, kw_only=True, eq=False)
class Settings:
    """What `fit` was told or, on a posterior, what it used. None means not set."""

    guide: Guide = keyword(
        f"the approximation to fit, which is one of {', '.join(map(repr, GUIDES))}. It may instead "
        "be your own subclass of `Family`, or a function from a model to a guide, such as Pyro's "
        "`AutoNormal`. A name gives exactly "
        "that guide, without curvature. A name such as 'dropout+curvature' adds the curvature, "
        "and 'laplace' means 'map+curvature'. By default the guide is dropout, and it has "
        "curvature unless you give `net` or `model`. A `model` that holds no network is instead "
        "sampled by 'mclmc' if it is small, and else gets 'mean-field+curvature'. "
        "Four names are references to judge a guide by: 'map' is a point estimate, 'gp' is an "
        "exact Gaussian process, and 'mclmc' and 'nuts' sample the model's own posterior.",
        _check_guide,
        methods=(*_ALL, "estimator"),
    )
    effort: Literal["high"] | None = keyword(
        "'high' takes minutes in place of seconds, for the best predictions. It mixes the usual "
        "fit with chains of 'mclmc' or, if the rows are many or related, trains more members. "
        "Each of those takes the settings that mean something to it. It does not go with `guide`, "
        "`net` or `model`.",
        one_of("high"),
    )
    net: nn.Module | None = keyword(
        "your own torch network, which is copied. Without it, a multilayer perceptron (MLP) is "
        "built.",
        _check_net,
        methods=_NETWORKS,
    )
    model: Callable[..., Any] | None = keyword(
        "your own Pyro model, `model(x, y=None)`, of which one site observes y. It replaces the "
        "network, the prior and the likelihood, and it gets the rows as they are.",
        _check_model,
        methods=_NETWORKS,
    )
    layers: Layers | None = keyword(
        "which layers are random. Give 'all', 'last', or a list of names, patterns and types. The "
        "other layers get point estimates under the same prior, unless you have frozen them.",
        _check_layers,
        methods=_NETWORKS,
    )
    hidden: tuple[int, ...] | None = keyword(
        "the widths of the MLP's hidden layers.", methods=_NETWORKS
    )
    activation: str | None = keyword(
        f"the MLP's activation, which is one of {', '.join(map(repr, ACTIVATIONS))}. If you give "
        "`hidden`, it is 'relu' by default.",
        one_of(*ACTIVATIONS),
        methods=_ALL,
    )
    gate: float | None = keyword(
        "if this is set, the MLP learns a gain for each input, and this is the length-scale of "
        "the gains' prior. Larger values switch off more of the irrelevant inputs.",
        check_positive,
        methods=_NETWORKS,
    )
    bins: int | None = keyword(
        "if set, the MLP also gets each input as ramps across this many bins, which lets "
        "it bend sharply along one input.",
        partial(check_count, minimum=0),
        methods=_NETWORKS,
    )
    likelihood: str | Likelihood | None = keyword(
        f"the distribution of an observation, which is one of {', '.join(map(repr, LIKELIHOODS))}. "
        "It may instead be a `Likelihood`, such as `Gaussian(tau=4.0)`. The notes below say what "
        "each is for.",
        lambda _, likelihood: as_likelihood(likelihood),
        methods=_ALL,
    )
    class_axis: int | None = keyword(
        "the axis on which an image or a sequence of outputs has its classes, or its means and "
        "scales. It is needed only if the shapes leave doubt. Give 1 for (N, C, H, W), and -1 for "
        "(N, T, V).",
        _check_integer,
        methods=_NETWORKS,
    )
    ignore_index: int | None = keyword(
        "the label that plays no part in fitting or scoring. By default it is -100, as in torch.",
        _check_integer,
        methods=_NETWORKS,
    )
    noise_scale: float | None = keyword(
        "a factor on the learned noise, which is applied after training.", check_positive
    )
    drop_rate: DropRate | None = keyword(
        "the probability of dropping a row of weights. Give one rate, a pair (input layer, later "
        "layers), or a mapping by site name.",
        _check_rates,
    )
    lengthscale: Lengthscale | None = keyword(
        "l, of the weights' prior N(0, I / l²). Give one number, a mapping by site name, or "
        "'learned', which finds one for each layer. It applies to the standardised network.",
        _check_lengthscale,
        methods=_ALL,
    )
    prior: Prior | None = keyword(
        "in place of `lengthscale`, a distribution for each weight, such as `Laplace(0.0, 0.5)`, "
        "or a function from a `Site` to one. It too applies to the standardised network.",
        check_prior,
        methods=_NETWORKS,
    )
    temperature: float | None = keyword(
        "T. The guide, the curvature and the samplers all aim at the prior times the likelihood "
        "to the power 1/T. Predictions keep the likelihood as it is.",
        check_positive,
        methods=_NETWORKS,
    )
    loss: ELBO | None = keyword(
        "one of Pyro's objectives, such as `RenyiELBO(alpha=0.5)`, to train by in place of the "
        "ELBO. Pyro then runs each step, so it is not compiled.",
        _check_loss,
    )
    curvature: bool | str | None = keyword(
        "whether to add the covariance that the training rows imply, which makes the uncertainty "
        "grow away from them. It may instead name that covariance's structure, which is one of "
        f"{', '.join(map(repr, STRUCTURES))}. `Posterior.with_curvature` gives the equations.",
        one_of(True, False, *STRUCTURES),
    )
    curvature_prior: float | str | None = keyword(
        "the prior precision λ of that covariance. Give a number, or 'evidence' to find it from "
        "the training rows, or 'lengthscale' for the curvature of the weights' own prior, which is "
        "l². The default is 'lengthscale' if you have set l or `prior`, and 'evidence' otherwise. "
        "'auto' turns to the evidence if `prior` has no curvature, and is the default if you did "
        "not ask for curvature. A prior that you name here is used at its full width, "
        "even if that bends a classifier's probabilities.",
        _check_curvature_prior,
    )
    curvature_scale: float | None = keyword(
        "a factor on the spread that the curvature adds.", check_positive
    )
    curvature_doubt: float | None = keyword(
        "for real targets, by how many times that factor may be too small or too large. An "
        "ensemble's members take different factors from that range, so their mixture has heavy "
        "tails away from the training rows. With 1, they all take the same.",
        check_positive,
    )
    ensemble: int | None = keyword(
        "how many independent fits to mix. With `net`, the first starts from its weights, and the "
        "others get new weights in the layers that look untrained.",
        check_count,
    )
    steps: int | None = keyword("how many Adam steps to take.", check_count)
    epochs: int | None = keyword(
        "how many passes to make over the rows, in place of `steps`.", check_count
    )
    batch_size: int | None = keyword("how many rows each step takes.", check_count)
    learning_rate: float | None = keyword(
        "Adam's starting rate, which decays to zero.", check_positive
    )
    kl_warmup: float | None = keyword(
        "the share of the steps over which the weight of the KL term rises from 0 to 1.",
        check_share,
    )
    chains: int | None = keyword(
        "how many chains a sampler runs.", partial(check_count, minimum=2), methods=SAMPLERS
    )
    samples: int | None = keyword(
        "how many draws each chain keeps. NUTS first warms up for as long as it then samples, and "
        "MCLMC for half as long.",
        partial(check_count, minimum=FEWEST_SAMPLES),
        methods=SAMPLERS,
    )
    thinning: int | None = keyword(
        "how many steps a chain of MCLMC takes for each draw that it keeps.",
        check_count,
        methods=["mclmc"],
    )
    tree_depth: int | None = keyword(
        "the base-2 logarithm of the most gradients that one draw of NUTS may take.",
        check_count,
        methods=["nuts"],
    )

    def __post_init__(self) -> None:
        check_keywords(self)
        self._resolve_guide()
        for name, value in vars(self).items():
            if value is not None and not self.takes(name):
                takers = [guide for guide in GUIDES if takes(guide, name)]
                raise ValueError(
                    f"{name} has no meaning for the guide {self.guide!r}; it goes with {takers}"
                )
        for name in ("hidden", "activation", "gate", "bins"):
            if self.net is not None and getattr(self, name) is not None:
                raise ValueError(f"pass net or {name}, not both: {name} describes a new network")
        for name in _NOT_WITH_MODEL:
            if self.model is not None and getattr(self, name) is not None:
                raise ValueError(f"{name} is for a network that fit wraps, and not for model=")
        for name in _GAUSSIAN_PRIOR:
            if self.prior is not None and getattr(self, name) is not None:
                raise ValueError(f"pass prior or {name}, not both: {name} sets a Gaussian prior")
        if self.steps and self.epochs:
            raise ValueError("pass steps or epochs, not both")
        by_site = isinstance(self.drop_rate, Mapping) or isinstance(self.lengthscale, Mapping)
        if by_site and self.is_built_in and self.hidden is None:
            raise ValueError("settings by site name need a known network: pass net or hidden")
        if self.traits.is_point and self.lengthscale == "learned":
            raise ValueError("a point estimate cannot learn its prior: both would shrink to zero")
        if self.hidden is not None:
            widths = self.hidden if isinstance(self.hidden, Iterable) else (self.hidden,)
            object.__setattr__(self, "hidden", tuple(check_count("hidden", w) for w in widths))
        if isinstance(self.drop_rate, list):
            object.__setattr__(self, "drop_rate", tuple(self.drop_rate))

    def _resolve_guide(self) -> None:
        (guide, named), curvature = split_name(self.guide), self.curvature
        if named and not (curvature is None or curvature):
            raise ValueError(f"the guide {self.guide!r} contradicts curvature=False")
        is_default = curvature is None and self.guide is None and self.is_built_in
        if is_default and self.prior is not None and self.curvature_prior is None:
            object.__setattr__(self, "curvature_prior", "auto")
        if not isinstance(curvature, str):
            curvature = bool(curvature) or has_curvature(vars(self))
        for name in OF_CURVATURE:
            if not curvature and getattr(self, name) is not None:
                raise ValueError(f"{name} has no meaning without curvature; pass curvature=True")
        # A model's own structure decides its guide, in `methods.for_model`.
        is_open = self.guide is None and self.model is not None and self.curvature is not False
        object.__setattr__(self, "guide", None if is_open else guide)
        object.__setattr__(self, "curvature", curvature or None)

    @property
    def is_built_in(self) -> bool:
        """Whether the network is the library's own MLP."""
        return self.net is None and self.model is None

    def without_curvature(self) -> Self:
        unset: dict[str, Any] = dict.fromkeys(OF_CURVATURE)
        return replace(self, curvature=None, **unset)

    @property
    def names_set(self) -> frozenset[str]:
        """The settings that have a value. `curvature=True` leaves its structure open."""
        return frozenset(k for k, v in vars(self).items() if v is not None and v is not True)

    @property
    def own_code(self) -> dict[str, Any]:
        """The settings that are objects of the user's, which no file can hold."""
        return {name: value for name, value in vars(self).items() if not _is_plain(value)}

    @property
    def traits(self) -> GuideTraits:
        return traits_of(self.guide)

    @property
    def method(self) -> str:
        """Its key in `methods.registry.METHODS`."""
        return "effort" if self.effort else self.traits.method

    def takes(self, name: str) -> bool:
        return takes(self.guide, name) or bool(self.effort and takes("mclmc", name))

    def filled(self, defaults: Mapping[str, Any]) -> Self:
        """With `defaults` in place of what is unset."""
        return replace(self, **{k: v for k, v in defaults.items() if self.leaves_open(k)})

    def leaves_open(self, name: str) -> bool:
        return getattr(self, name) is None and (self.prior is None or name not in _GAUSSIAN_PRIOR)

    @property
    def states_prior(self) -> bool:
        return self.prior is not None or self.lengthscale not in (None, "learned")

    def shown(self) -> dict[str, Any]:
        """The settings by name, with modules as short text."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        if isinstance(self.likelihood, Likelihood):
            values["likelihood"] = repr(self.likelihood)
        if isinstance(self.layers, type | list | tuple):
            chosen = [self.layers] if isinstance(self.layers, type) else self.layers
            values["layers"] = [getattr(choice, "__name__", choice) for choice in chosen]
        if not isinstance(self.guide, str):
            values["guide"] = name_of(self.guide)
        for name in ("model", "loss", "prior"):
            if (code := values[name]) is not None:
                values[name] = repr(code) if isinstance(code, Distribution) else name_of(code)
        return values | {"net": None if self.net is None else type(self.net).__name__}

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in self.shown().items() if value is not None)
        return f"Settings({', '.join(shown)})"

    @property
    def kind(self) -> Kind | None:
        return None if self.likelihood is None else as_likelihood(self.likelihood).kind

    @property
    def target_options(self) -> TargetOptions:
        width = as_likelihood(self.likelihood or "gaussian").width(1)
        ignored = IGNORED if self.ignore_index is None else int(self.ignore_index)
        return TargetOptions(self.kind, width, self.class_axis, ignored)

    @property
    def schedule(self) -> Schedule:
        assert self.steps and self.batch_size and self.learning_rate  # noqa: PT018
        return Schedule(self.steps, self.batch_size, self.learning_rate, self.kl_warmup or 0.0)

    @property
    def shape(self) -> tuple[Any, ...]:
        """Equal for settings whose replicas can train in one step."""
        network = self.net, self.model, self.hidden, self.activation, self.gate is None, self.bins
        learned = isinstance(self.lengthscale, str)
        return self.guide, network, self.likelihood, learned, self.steps, self.batch_size


def _is_plain(value: Any) -> bool:
    try:
        plain(value)
    except TypeError:
        return False
    return True


def takes(guide: Guide | None, setting: str) -> bool:
    """Whether a setting means anything to a guide."""
    traits = traits_of(guide)
    if setting == "drop_rate" and not traits.has_drop_rate:
        return False
    if setting == "loss" and traits.is_point:  # Every objective has the same optimum for it.
        return False
    return traits.method in Settings.__dataclass_fields__[setting].metadata["methods"]


def has_curvature(keywords: Mapping[str, Any]) -> bool:
    """Whether a fit with these keywords would have it."""
    guide, net, model, asked = map(keywords.get, ("guide", "net", "model", "curvature"))
    is_default = guide is None and net is None and model is None
    implied = is_default or split_name(guide)[1]
    return takes(guide, "curvature") and (implied if asked is None else bool(asked))
