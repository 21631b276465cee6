"""Conversions between a prior's length-scale, the noise precision τ and weight decay."""

import math
from dataclasses import dataclass
from typing import Literal

from pyro_mcd._utils.checks import check_choice, check_count, check_positive, check_rate

Loss = Literal["mse", "squared-error", "half-squared-error", "cross-entropy"]


@dataclass(frozen=True, kw_only=True)
class WeightDecay:
    r"""Convert between one layer's weight decay, its prior's length-scale and the noise precision.

    Ordinary dropout training with an L2 penalty has the gradient of the ELBO, if the coefficient
    of the layer's squared weights is

    .. math::

        \lambda = \frac{(1 - p) \, l^2}{2 N \tau}

    Here l is the length-scale of the prior N(0, I / l²), and τ is the precision of the noise. The
    number in your training code is a multiple of λ that depends on the conventions below. Their
    defaults describe `nn.MSELoss`, `nn.Dropout`, and the `weight_decay` of SGD or Adam. That of
    AdamW is not an L2 penalty, and has no such meaning.

    Args:
        rows: N, the number of training rows.
        drop_rate: p, the rate on the layer's input. It is 0 for a bias.
        loss: the loss on the data, averaged over the rows. "half-squared-error" and
            "cross-entropy" leave λ as it is. "squared-error" doubles it. "mse" also averages over
            the D outputs, and multiplies it by 2/D.
        outputs: D, the number of outputs. Only "mse" depends on it.
        rescaled: whether kept units are divided by 1 − p, as `nn.Dropout` does. That divides λ by
            (1 − p)².
        applied_by: "penalty" if the decay is a coefficient of the squared weights in the loss, or
            "optimizer" if it is the optimiser's `weight_decay`, which doubles λ.

    Examples:
        >>> import pyro_mcd as mcd
        >>> layer = mcd.WeightDecay(rows=1000, drop_rate=0.2)
        >>> decay = layer.decay(lengthscale=2.0, tau=4.0)
        >>> round(decay, 6)
        0.0025
        >>> round(layer.lengthscale(decay, tau=4.0), 6), round(layer.tau(decay, lengthscale=2.0), 6)
        (2.0, 4.0)
    """

    rows: int
    drop_rate: float
    loss: Loss = "mse"
    outputs: int = 1
    rescaled: bool = True
    applied_by: Literal["optimizer", "penalty"] = "optimizer"

    def __post_init__(self) -> None:
        check_count("rows", self.rows)
        check_count("outputs", self.outputs)
        check_rate("drop_rate", self.drop_rate)
        check_choice("loss", self.loss, self._loss_factors())
        check_choice("applied_by", self.applied_by, ("optimizer", "penalty"))

    def decay(self, lengthscale: float, tau: float = 1.0) -> float:
        """Find the weight decay that matches a prior.

        Args:
            lengthscale: l, of the prior N(0, I / l²).
            tau: τ, the precision of the noise. With "cross-entropy" it must stay 1.

        Returns:
            The number to use in your training code.
        """
        return self._factor() * check_positive("lengthscale", lengthscale) ** 2 / self._tau(tau)

    def lengthscale(self, decay: float, tau: float = 1.0) -> float:
        """Find the prior that a weight decay implies.

        Args:
            decay: the number in your training code.
            tau: τ, the precision of the noise. With "cross-entropy" it must stay 1.

        Returns:
            The length-scale l of the prior N(0, I / l²).
        """
        return math.sqrt(check_positive("decay", decay) * self._tau(tau) / self._factor())

    def tau(self, decay: float, lengthscale: float) -> float:
        """Find the noise that a weight decay and a prior imply, in a regression.

        Args:
            decay: the number in your training code.
            lengthscale: l, of the prior N(0, I / l²).

        Returns:
            The precision τ, which is one over the variance of the noise.
        """
        if self.loss == "cross-entropy":
            raise ValueError("cross-entropy has no noise precision tau to solve for")
        return self.decay(lengthscale) / check_positive("decay", decay)

    def _tau(self, tau: float) -> float:
        if self.loss == "cross-entropy" and tau != 1:
            raise ValueError(f"cross-entropy has no noise precision: leave tau at 1, got {tau}")
        return check_positive("tau", tau)

    def _loss_factors(self) -> dict[str, float]:
        return {
            "mse": 2 / self.outputs,
            "squared-error": 2,
            "half-squared-error": 1,
            "cross-entropy": 1,
        }

    def _factor(self) -> float:
        keep = 1 - self.drop_rate
        factor = keep / (2 * self.rows) * self._loss_factors()[self.loss]
        if self.rescaled:
            factor /= keep**2
        return 2 * factor if self.applied_by == "optimizer" else factor
