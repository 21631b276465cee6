"""`as_posterior`: the result of the user's own training loop."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, cast

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoLaplaceApproximation

from pyro_mcd._utils.checks import check_count
from pyro_mcd._utils.global_state import seeded
from pyro_mcd._utils.limits import check_numbers
from pyro_mcd._utils.turns import in_turn
from pyro_mcd.curvature.covariance import Curvature
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.dense import TargetOptions
from pyro_mcd.data.for_model import problem_for
from pyro_mcd.data.reader import Reader
from pyro_mcd.data.reading import read_rows
from pyro_mcd.fitting.given_draws import given_draws
from pyro_mcd.fitting.trained import posterior_of
from pyro_mcd.guides.auto import AutoFamily
from pyro_mcd.guides.family import is_family
from pyro_mcd.guides.fitted import FittedGuide
from pyro_mcd.guides.samples import SampleGuide
from pyro_mcd.methods.svi.pyro_laplace import pyros_covariance
from pyro_mcd.models.base import Found, Model
from pyro_mcd.models.batch import Batch, to_device
from pyro_mcd.models.bnn import BNN
from pyro_mcd.models.hand_written.parameters import trained_guide
from pyro_mcd.models.hand_written.plates import whole_plates
from pyro_mcd.models.layout import IGNORED
from pyro_mcd.models.probe import MOST_ROWS, Probe
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.predictive.member import Member
from pyro_mcd.settings.settings import Settings


@in_turn()
@torch.inference_mode(False)
def as_posterior(
    model: Callable[..., Any],
    guide: Callable[..., Any] | Mapping[str, Any],
    x: Any,
    y: Any,
    *,
    curvature: bool | str = False,
    draws: int = 2000,
    seed: int = 0,
) -> Posterior:
    """Turn a model and a guide that you have trained yourself into a `Posterior`.

    Nothing is trained. This library's guides are copied whole. Any other guide is replaced by its
    draws, which need no code to load, but cannot be trained further.

    Args:
        model: a `BNN`, or a function `model(x, y=None)` such as `fit` takes.
        guide: its guide, trained by Pyro's `SVI` or by a torch optimiser. It may instead be a dict
            of each latent site's draws, from any library, of shape (draws, ...) or (chains, draws,
            ...). With chains, the result has a `convergence`, and can be a reference.
        x, y: the training rows, as the model took them.
        curvature: whether to add the curvature of these rows, as `Posterior.with_curvature` does.
            It may instead name a structure.
        draws: how many draws stand in for a guide from outside this library.
        seed: the seed of those draws.

    Returns:
        A `Posterior` that predicts, exports and saves. It is a copy, so `guide` may go on training.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import pyro, torch
        >>> pyro.set_rng_seed(0)
        >>> x = torch.randn(100, 2)
        >>> y = 3 * x[:, 0] + 0.5 * torch.randn(100)
        >>> model = mcd.BNN(torch.nn.Linear(2, 1), data_size=100)
        >>> guide = mcd.AutoMeanField(model)
        >>> adam, elbo = pyro.optim.Adam({"lr": 0.03}), pyro.infer.TraceMeanField_ELBO()
        >>> svi = pyro.infer.SVI(model, guide, adam, elbo)
        >>> losses = [svi.step(x, y) for _ in range(300)]
        >>> posterior = mcd.as_posterior(model, guide, x, y)
        >>> posterior.predict(torch.tensor([[1.0, 0.0]])).mean.round()
        array([3.])

        Draws from another sampler stand in for the guide.

        >>> slopes = torch.tensor([[3.0, 0.0]]) + 0.05 * torch.randn(500, 1, 2)
        >>> draws = {"net.weight": slopes, "net.bias": torch.zeros(500, 1)}
        >>> mcd.as_posterior(model, draws, x, y).predict(x[:1] * 0 + 1).epistemic_std.round(1)
        array([0.1])
    """
    own: Model
    if isinstance(model, BNN):
        own = copy.deepcopy(model).eval()
        width, ignored = own.likelihood.width(1), own.ignore_index
        options = TargetOptions(
            own.likelihood.kind, width, own.class_axis, IGNORED if ignored is None else ignored
        )
        data = read_rows(x, y, Reader(options, own.net, trained=True))
        Probe.of(own.net, own.network_input(to_device(data.fixed_rows(MOST_ROWS).x, own.device)))
        described: dict[str, Any] = {"net": own.net, "likelihood": own.likelihood}
        described |= {"temperature": own.temperature} if own.temperature != 1 else {}
        described |= {"prior": own.own_prior.given} if own.own_prior else {}
    else:
        device = y.device if isinstance(y, torch.Tensor) else torch.device("cpu")
        data = read_rows(x, y, Reader(model=model, trained=True, device=device))
        described = {"model": model}
        own = cast(Model, problem_for(model, data, device, trained=True).hand_written)
    size = len(data) if own.data_size is None else float(own.data_size)
    own.take_rows(size, Found(data.targets.layout, data.has_gaps))
    rows = own.as_argument(to_device(data.x, own.device))
    fitted: FittedGuide
    convergence = covariance = None
    if isinstance(guide, Mapping):
        fitted, convergence = given_draws(guide, own, rows, _targets(own, data))
    else:
        with seeded(check_count("seed", seed, minimum=0), own.device):
            fitted, covariance = _copied(guide, own, rows, data, check_count("draws", draws))
    family = fitted.family if type(fitted) is AutoFamily else None
    settings = Settings(guide=family if family and is_family(family) else type(fitted), **described)
    members = [Member(own, fitted, curvature=covariance)]
    posterior = posterior_of(members, data, settings, convergence=convergence)
    return (
        posterior.with_curvature(x, y, curvature=curvature, seed=seed) if curvature else posterior
    )


def _targets(model: Model, data: Dataset) -> torch.Tensor:
    is_class = data.targets.kind == "class"
    return data.y.to(model.device, torch.long if is_class else torch.get_default_dtype())


def _copied(
    guide: Any, model: Model, x: Batch, data: Dataset, draws: int
) -> tuple[FittedGuide, Curvature | None]:
    args = x, data.targets.like_targets(_targets(model, data))
    with (
        poutine.block(),
        pyro.validation_enabled(False),
        whole_plates(),
        trained_guide(guide, args, {}) as draw,
    ):
        first = draw()
        if missing := [site for site in model.sites if site not in first]:
            raise ValueError(f"the guide does not sample the model's sites {missing}")
        if isinstance(guide, AutoFamily):
            return copy.deepcopy(guide, {id(guide.model): model}), None
        check_numbers("the guide's draws", draws, model.weight_count)
        with torch.no_grad():
            each = [draw() for _ in range(draws)]
        is_laplace = isinstance(guide, AutoLaplaceApproximation)
        covariance = pyros_covariance(guide, *args) if is_laplace else None
    return SampleGuide.of(
        {site: torch.stack([d[site] for d in each])[None] for site in model.sites}
    ), covariance
