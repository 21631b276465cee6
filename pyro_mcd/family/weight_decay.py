"""Conversions between a prior's length-scale, the noise precision τ and weight decay."""

import math
from dataclasses import dataclass
from typing import Literal

from pyro_mcd._utils.checks import check_choice, check_count, check_positive, check_rate

Loss = Literal["mse", "squared-error", "half-squared-error", "cross-entropy"]


@dataclass(frozen=True, kw_only=True)
class WeightDecay:
    """How one layer is trained by ordinary dropout, which fixes what its weight decay means.

    Every convention is a multiple of λ = (1 − p) l² / (2Nτ). The defaults describe `MSELoss`,
    `nn.Dropout` and the `weight_decay` of SGD or Adam (not AdamW, which is no L2 penalty):

        layer = WeightDecay(rows=1000, drop_rate=0.1)
        decay = layer.decay(lengthscale=0.5, tau=4.0)
        layer.lengthscale(decay, tau=4.0), layer.tau(decay, lengthscale=0.5)    # 0.5, 4.0

    Args:
        rows: N, the number of training rows.
        drop_rate: p on the layer's input; 0 for a bias.
        loss: the data term, averaged over rows: "half-squared-error" is ‖y − f‖²/2,
            "squared-error" is ‖y − f‖², and "mse" also averages over the outputs.
        outputs: D, the number of outputs. Only "mse" depends on it.
        rescaled: whether kept units are divided by 1 − p, as `nn.Dropout` does.
        applied_by: "optimizer" for its `weight_decay`, or "penalty" for a coefficient of ‖W‖²
            in the loss.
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
        """The weight decay that matches the prior N(0, I / lengthscale²)."""
        return self._factor() * check_positive("lengthscale", lengthscale) ** 2 / self._tau(tau)

    def lengthscale(self, decay: float, tau: float = 1.0) -> float:
        """The length-scale of the prior that a weight decay implies."""
        return math.sqrt(check_positive("decay", decay) * self._tau(tau) / self._factor())

    def tau(self, decay: float, lengthscale: float) -> float:
        """The noise precision that a weight decay and a length-scale imply."""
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
