"""Another library's draws of a model's sites, as a guide."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_mcd._utils.notices import notify
from pyro_mcd.guides.samples import SampleGuide
from pyro_mcd.methods.base import Convergence
from pyro_mcd.methods.sampling.convergence import judge, judged_values
from pyro_mcd.methods.sampling.potentials import point_estimates
from pyro_mcd.models.base import Model
from pyro_mcd.models.batch import Batch
from pyro_mcd.models.hand_written.model import HandWritten
from pyro_mcd.settings.settings import FEWEST_SAMPLES


def given_draws(
    draws: Mapping[str, Any], model: Model, x: Batch, y: Tensor
) -> tuple[SampleGuide, Convergence | None]:
    """Keys that are no latent site, such as those of deterministic ones, are passed over."""
    if isinstance(model, HandWritten):
        examples = model.typical_values()
    else:
        examples = {site.name: site.start for site in model.latent_sites()}
        noise = {n: p for n, p in point_estimates(model).items() if n.startswith("likelihood.")}
        examples |= {name: value for name, value in noise.items() if name in draws}
        if lacking := sorted(noise.keys() - draws.keys()):
            notify(f"The draws have no {lacking}, so the model's own values stand for them.")
    if missing := [site for site in examples if site not in draws]:
        raise ValueError(f"the draws lack the model's sites {missing}; they have {list(draws)}")
    values = {name: _by_chain(name, draws[name], like) for name, like in examples.items()}
    counts = {name: tuple(each.shape[:2]) for name, each in values.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(f"every site needs the same chains and draws, but they have {counts}")
    for name, transform in model.transforms().items():
        # Only what is inside the support comes back from the unconstrained scale as it went.
        back = values[name] if transform is None else transform(transform.inv(values[name]))
        if not back.allclose(values[name], rtol=1e-3, atol=1e-5):
            raise ValueError(
                f"some draws of {name!r} are outside its support. Give them as the model samples "
                "them, and not on an unconstrained scale."
            )
    guide = SampleGuide.of(values)
    if len(guide.values) < 2 or guide.values.shape[1] < FEWEST_SAMPLES:
        return guide, None
    return guide, judge(judged_values(model, guide, x, y), 0, "The sampler", "Run it for longer.")


def _by_chain(name: str, draws: Any, like: Tensor) -> Tensor:
    """Of shape (chains, draws, ...), and of the type and on the device of `like`."""
    values = (draws.detach() if isinstance(draws, Tensor) else torch.tensor(np.asarray(draws))).to(
        like
    )
    leading = values.dim() - like.dim()
    if leading not in (1, 2) or values.shape[leading:] != like.shape or not values.numel():
        raise ValueError(
            f"the site {name!r} has the shape {tuple(like.shape)}, so its draws need that after "
            f"(draws,) or (chains, draws), but have {tuple(values.shape)}"
        )
    if not values.isfinite().all():
        raise ValueError(f"the draws of {name!r} are not all finite")
    return values if leading == 2 else values[None]
