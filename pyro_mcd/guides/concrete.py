"""The guide that learns its drop rates by the ELBO."""

from pyro_mcd._utils.notices import notify
from pyro_mcd.guides.dropout import AutoDropout

COLLAPSED_RATE = 0.002


class AutoConcreteDropout(AutoDropout):
    r"""A dropout guide that learns one drop rate for each site, by the ELBO.

    Its family and its methods are those of `AutoDropout`. The masks stay hard, and the rate p gets
    its gradient from a straight-through estimator, which is the Concrete relaxation at zero
    temperature. For a loss f of one mask, the estimator is

    .. math::

        \frac{\partial}{\partial p} \mathbb{E} f = f(0) - f(1) \approx -\frac{f'(0) + f'(1)}{2}

    With a narrow σ, the entropy in the ELBO rewards a rate by at most log 2 for each row. Learned
    rates therefore tend to collapse, and the network to overfit. Prefer a rate that is chosen on
    held-out rows, as `fit` does for plain dropout.

    Args:
        model: a Pyro model, which may be a function, a `PyroModule` or a `BNN`.
        drop_rate: the rate to start from, for all the matrices or by site name. A rate of 0 is not
            learned.
        scale, kl, row_dims, roles, create_plates, init_loc_fn: as for `AutoDropout`.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import pyro, torch
        >>> pyro.set_rng_seed(0)
        >>> x = torch.randn(100, 2)
        >>> y = 3 * x[:, 0] + 0.5 * torch.randn(100)
        >>> model = mcd.BNN(torch.nn.Linear(2, 1), data_size=100)
        >>> guide = mcd.AutoConcreteDropout(model, drop_rate=0.3)
        >>> adam, elbo = pyro.optim.Adam({"lr": 0.03}), pyro.infer.TraceMeanField_ELBO()
        >>> svi = pyro.infer.SVI(model, guide, adam, elbo)
        >>> losses = [svi.step(x, y) for _ in range(300)]
        >>> guide.drop_rates()["net.weight"] < 0.1
        True
    """

    learns_drop_rate = True

    def collapsed_rates(self) -> dict[str, float]:
        """Find the learned rates that have fallen so low that they give almost no uncertainty.

        Returns:
            A dict from the name of each site whose learned rate is below 0.002 to that rate.
        """
        learned = {site for site, family in self.families().items() if family.learn_rate}
        return {s: p for s, p in self.drop_rates().items() if s in learned and p < COLLAPSED_RATE}

    def report_on_training(self) -> None:
        if self.collapsed_rates():
            notify(
                f"The guide's drop rates collapsed below {COLLAPSED_RATE}, so it may be "
                "overconfident. guide='dropout' chooses its rates on held-out rows instead."
            )
