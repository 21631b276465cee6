"""The settings of a fit, and the replica that they describe."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from torch import Tensor, nn

from pyro_mcd.checks import check_choice, check_count, check_positive, check_rate
from pyro_mcd.guides.auto import AutoDropout, AutoMeanField, AutoPoint
from pyro_mcd.guides.base import RowGuide
from pyro_mcd.guides.foreign import ForeignGuide
from pyro_mcd.guides.learned import AutoConcreteDropout, AutoMixture
from pyro_mcd.inference.replica import Replica, seeded
from pyro_mcd.inference.schedule import Schedule
from pyro_mcd.models.bnn import BNN, Lengthscale
from pyro_mcd.models.layers import reinitialised
from pyro_mcd.models.likelihoods import Kind, Likelihood, as_likelihood
from pyro_mcd.models.mlp import ACTIVATIONS, MLP
from pyro_mcd.models.probes import Survey, check_likelihood, check_network
from pyro_mcd.models.treatments import Layers, last_layer
from pyro_mcd.notices import notify
from pyro_mcd.tuning.problem import Problem

Guide = str | Callable[[BNN], Any]
DropRate = float | tuple[float, float] | Mapping[str, float]

GUIDES: dict[str, Callable[..., RowGuide]] = {
    "dropout": AutoDropout,
    "mean-field": AutoMeanField,
    "concrete-dropout": AutoConcreteDropout,
    "mixture": AutoMixture,
    "map": AutoPoint,
}
_SAMPLER = {"chains", "samples", "tree_depth"}
# The exact references, and the settings that each takes.
REFERENCES = {
    "gp": {"activation", "lengthscale", "likelihood"},
    "nuts": {
        "net",
        "layers",
        "hidden",
        "activation",
        "gate",
        "lengthscale",
        "likelihood",
        *_SAMPLER,
    },
}


def name_of(code: Any) -> str:
    """That of a function or class, or of an object's class."""
    code = getattr(code, "func", code)
    return str(getattr(code, "__name__", type(code).__name__))


def takes(guide: Guide, setting: str) -> bool:
    """Whether a setting means anything to a guide."""
    if isinstance(guide, str) and guide in REFERENCES:
        return setting in REFERENCES[guide] or setting == "guide"
    if setting == "drop_rate":
        return guide in ("dropout", "concrete-dropout", "mixture")
    return setting not in _SAMPLER


@dataclass(frozen=True, kw_only=True, eq=False)
class Settings:
    """What `fit` was told or, on a posterior, what it used. None means not set."""

    guide: Guide = "dropout"
    net: nn.Module | None = None
    layers: Layers | None = None
    hidden: tuple[int, ...] | None = None
    activation: str | None = None
    gate: float | None = None
    likelihood: str | Likelihood | None = None
    noise_scale: float | None = None
    drop_rate: DropRate | None = None
    lengthscale: Lengthscale | None = None
    ensemble: int | None = None
    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    kl_warmup: float | None = None
    chains: int | None = None
    samples: int | None = None
    tree_depth: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.guide, nn.Module):
            raise TypeError("guide must be a name, or a function from a model to a new guide")
        if not callable(self.guide):
            check_choice("guide", self.guide, [*GUIDES, *REFERENCES])
        for name, value in vars(self).items():
            if value is not None and not takes(self.guide, name):
                takers = [guide for guide in (*GUIDES, *REFERENCES) if takes(guide, name)]
                raise ValueError(
                    f"{name} has no meaning for the guide {self.guide!r}; it goes with {takers}"
                )
        if self.net is not None and not isinstance(self.net, nn.Module):
            raise TypeError(f"net must be a torch.nn.Module, got {type(self.net).__name__}")
        for name in ("hidden", "activation", "gate"):
            if self.net is not None and getattr(self, name) is not None:
                raise ValueError(f"pass net or {name}, not both: {name} describes a new network")
        if isinstance(self.layers, Mapping):
            raise TypeError("layers takes 'all', 'last', or a list of names and types")
        if self.activation is not None:
            check_choice("activation", self.activation, ACTIVATIONS)
        if self.hidden is not None:
            widths = self.hidden if isinstance(self.hidden, Iterable) else (self.hidden,)
            object.__setattr__(self, "hidden", tuple(check_count("hidden", w) for w in widths))
        if self.likelihood is not None:
            as_likelihood(self.likelihood)
        self._check_rates()
        if isinstance(self.lengthscale, str):
            check_choice("a lengthscale that is not a number", self.lengthscale, ["learned"])
        elif not isinstance(self.lengthscale, Mapping | None):
            check_positive("lengthscale", self.lengthscale)
        for name in ("ensemble", "steps", "batch_size", *_SAMPLER):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), {"chains": 2, "samples": 4}.get(name, 1))
        for name in ("learning_rate", "gate", "noise_scale"):
            if getattr(self, name) is not None:
                check_positive(name, getattr(self, name))
        if self.guide == "map" and self.lengthscale == "learned":
            raise ValueError("a point estimate cannot learn its prior: both would shrink to zero")
        if self.kl_warmup is not None and not 0 <= self.kl_warmup <= 1:
            raise ValueError(f"kl_warmup is a share of the steps, in [0, 1], got {self.kl_warmup}")

    def _check_rates(self) -> None:
        rates: Any = self.drop_rate
        by_site = isinstance(rates, Mapping) or isinstance(self.lengthscale, Mapping)
        if by_site and self.net is None and self.hidden is None:
            raise ValueError("settings by site name need a known network: pass net or hidden")
        if rates is None:
            return
        if isinstance(rates, tuple | list):
            if len(rates) != 2:
                raise ValueError(f"drop_rate as a pair is (input, hidden), got {rates!r}")
            object.__setattr__(self, "drop_rate", tuple(rates))
        else:
            rates = rates.values() if isinstance(rates, Mapping) else [rates]
        for rate in rates:
            check_rate("drop_rate", rate)

    def filled(self, defaults: Mapping[str, Any]) -> Self:
        """With `defaults` in place of what is unset."""
        return replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})

    def shown(self) -> dict[str, Any]:
        """The settings by name, with modules as short text."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        if isinstance(self.likelihood, Likelihood):
            values["likelihood"] = repr(self.likelihood)
        if isinstance(self.layers, type | list | tuple):
            chosen = [self.layers] if isinstance(self.layers, type) else self.layers
            values["layers"] = [getattr(choice, "__name__", choice) for choice in chosen]
        if callable(self.guide):
            values["guide"] = name_of(self.guide)
        return values | {"net": None if self.net is None else type(self.net).__name__}

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in self.shown().items() if value is not None)
        return f"Settings({', '.join(shown)})"

    @property
    def kind(self) -> Kind | None:
        return None if self.likelihood is None else as_likelihood(self.likelihood).kind

    @property
    def has_rates(self) -> bool:
        return takes(self.guide, "drop_rate")

    @property
    def learns_scales(self) -> bool:
        return self.guide in ("mean-field", "mixture")

    @property
    def schedule(self) -> Schedule:
        assert self.steps and self.batch_size and self.learning_rate  # noqa: PT018
        return Schedule(self.steps, self.batch_size, self.learning_rate, self.kl_warmup or 0.0)

    @property
    def shape(self) -> tuple[Any, ...]:
        """Equal for settings whose replicas can train in one step."""
        network = self.net, self.hidden, self.activation, self.gate is None
        learned = isinstance(self.lengthscale, str)
        return self.guide, network, self.likelihood, learned, self.steps, self.batch_size

    def replica(
        self, problem: Problem, seed: int, *, rows: Tensor | None = None, reset: bool = False
    ) -> Replica:
        """An untrained fit. With `reset`, the user's network gets new starting weights."""
        assert self.likelihood is not None
        x, y, device = problem.x, problem.y, problem.like.device
        likelihood = copy.deepcopy(as_likelihood(self.likelihood))
        likelihood.adapt(y, problem.y_scaling.unit)
        width = likelihood.width(problem.columns)
        with seeded(seed, device):
            net = self._network(x, width, reset)
            layers = self.layers or "all"
            if layers == "last" and problem.survey is not None:
                layers = last_layer(net, problem.survey.widths)
            size = len(y if rows is None else rows)
            model = BNN(net, 1.0, likelihood, data_size=size, layers=layers).to(device)
            model.set_prior(self._lengthscales(model))
            if self.net is not None:
                check_network(model, x, width)
            check_likelihood(model, width)
            return Replica(model, self._guide(model, problem), x, y, seed, rows, problem.epochs)

    def _lengthscales(self, model: BNN) -> Lengthscale:
        assert self.lengthscale is not None
        if (
            "net.0.gain" not in model.sites
            or self.gate is None
            or isinstance(self.lengthscale, str)
        ):
            return self.lengthscale
        if isinstance(self.lengthscale, Mapping):
            return {"net.0.gain": self.gate, **self.lengthscale}
        return dict.fromkeys(model.sites, self.lengthscale) | {"net.0.gain": self.gate}

    def _network(self, x: Any, width: int, reset: bool) -> nn.Module:
        if self.net is None:
            if x.dim() != 2:
                raise ValueError(f"x has shape {tuple(x.shape)}: flatten its rows, or pass net=")
            widths = [x.shape[1], *(self.hidden or ()), width]
            return MLP(widths, self.activation or "relu", self.gate is not None).to(x.dtype)
        if not reset:
            return self.net
        net, kept = reinitialised(self.net)
        if kept:
            notify("Layers that look trained start from their own weights in every member.")
        return net

    def _guide(self, model: BNN, problem: Problem) -> RowGuide | ForeignGuide:
        if callable(self.guide):
            guide = self.guide(model)
            if not callable(guide):
                raise TypeError(f"guide(model) must return a Pyro guide, got {guide!r}")
            return guide if isinstance(guide, RowGuide) and guide.is_set_up else ForeignGuide(guide)
        if not self.has_rates:
            return GUIDES[self.guide](model)
        guide = GUIDES[self.guide](model, self._rates(model, problem.survey))
        if self.net is not None and isinstance(guide, AutoDropout):
            guide.rescale()  # It may be trained, and should not start by shrinking.
        return guide

    def _rates(self, model: BNN, survey: Survey | None) -> Any:
        rates: Any = self.drop_rate
        if isinstance(rates, Mapping):
            return rates
        if not isinstance(rates, tuple):
            # A row of such a layer is a whole colour channel, or all of a grey image.
            rates = (0.0 if survey and survey.starts_with_convolution else rates, rates)
        matrices = (name for name, p in model.net.named_parameters() if p.dim() > 1)
        first = f"net.{next(iter(survey.widths) if survey else matrices, '')}"
        return {site: rates[site != first] for site, rows in model.sites.items() if rows.dims}
