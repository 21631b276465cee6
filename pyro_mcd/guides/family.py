"""What anyone writes to define a guide: one site's parameters, and their distribution."""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from pyro_mcd._utils.plain import Plain, constructor_arguments, named_tensors
from pyro_mcd.family.drawing import draw
from pyro_mcd.family.noise import Noise
from pyro_mcd.guides.sites import Site


class Family(nn.Module):
    """The approximate posterior of one site, from which `AutoFamily` makes a guide.

    A subclass creates its parameters in `__init__`, and its `forward` returns any distribution of
    the site's shape that has `rsample`, and draws no noise itself. The KL from the prior is torch's
    `kl_divergence` where that is registered, and is otherwise sampled. A Pyro model's site with a
    constrained support is described on the unconstrained scale. Give the class to `fit`, `compare`
    or `bayesian` as the guide, and to `load` again. `functools.partial` gives it arguments.

    A family may also define `per_example(x)`. For a linear layer with the weight w, that returns
    `x @ w.T` with a new draw of w for each row of `x`, which makes the gradient less noisy. A
    `Normal` or a `RowMixture` needs no such method.

    Args:
        site: the `Site` that it approximates.

    Attributes:
        has_drop_rate: whether the constructor takes `drop_rate`, which `fit` then tunes. A bias
            gets 0. The family keeps it as a buffer of that name.
        learns_drop_rate: whether training moves that rate, so that `fit` need not tune it.
        learns_scales: whether it learns its spread. `fit` then tunes the KL's warm-up and tries a
            learned prior, as for mean-field.
        is_point: whether it is a point estimate, which has no finite KL.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import pyro.distributions as dist
        >>> import torch
        >>> class Noisy(mcd.Family):
        ...     def __init__(self, site):
        ...         super().__init__(site)
        ...         self.loc = torch.nn.Parameter(site.start.clone())
        ...
        ...     def forward(self):
        ...         return dist.Normal(self.loc, 0.1 * self.loc.abs() + 1e-3)
        >>> x = torch.linspace(-2, 2, 100)[:, None]
        >>> settings = dict(hidden=(20,), likelihood="gaussian", lengthscale=1.0, steps=300)
        >>> posterior = mcd.fit(x, 3 * x[:, 0], guide=Noisy, **settings)
        >>> round(posterior.predict([[1.0]]).mean[0])
        3
    """

    has_drop_rate: ClassVar[bool] = False
    learns_drop_rate: ClassVar[bool] = False
    learns_scales: ClassVar[bool] = False
    is_point: bool = False
    per_example: Callable[[Tensor], Tensor] | None = None
    _arguments: Plain | None

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.site = site

    @functools.wraps(__init__)  # type: ignore[misc]
    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        family = super().__new__(cls)
        family._arguments = constructor_arguments(cls, args, kwargs)
        return family

    def forward(self) -> Any:
        """Give the site's approximate posterior. A subclass defines this.

        Returns:
            A torch or Pyro distribution whose draws have the shape of `site.start`.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a forward method")

    def saved_arguments(self) -> Plain | None:
        """Those of its constructor after the site, or None if a file cannot hold them."""
        return self._arguments

    def snapshot(self) -> Any:
        """The distribution as it is now, which training does not change."""
        copies = {name: tensor.detach().clone() for name, tensor in named_tensors(self).items()}
        return torch.func.functional_call(self, copies, ())

    def drawer(self) -> Callable[[Noise], Tensor]:
        """A function that makes one draw."""
        q = self.snapshot()
        return lambda noise: draw(q, noise)

    def has_spread(self) -> bool:
        """Whether its draws differ by more than rounding, apart from any that are dropped."""
        return not self.is_point

    def current_drop_rate(self) -> float | None:
        return float(torch.as_tensor(self.drop_rate).detach()) if self.has_drop_rate else None

    def gaussian_parameters(self) -> tuple[Tensor, Tensor | None] | None:
        """If Newton's method may move it: its free mean, and its free log σ if it has one."""
        return None

    def describe(self) -> dict[str, Any]:
        """Its part of its row in `AutoFamily.summary`."""
        spread = math.nan
        with suppress(NotImplementedError):
            spread = self.snapshot().variance.sqrt().mean().item()
        scale = "learned" if self.learns_scales else "fixed"
        return {"family": type(self).__name__, "scale": scale, "mean_scale": spread}


def is_family(guide: Any) -> bool:
    """Whether it is a subclass of `Family`, or a `functools.partial` of one."""
    cls = getattr(guide, "func", guide)
    return isinstance(cls, type) and issubclass(cls, Family)
