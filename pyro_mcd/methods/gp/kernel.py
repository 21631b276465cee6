"""The covariance of a network with one hidden layer, under its prior."""

import functools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyro_mcd._utils.checks import check_choice, check_count, check_positive

FEATURES = {"relu": torch.relu, "erf": torch.erf, "tanh": torch.tanh}
ERF_TERMS = 5
# The angle's gradient is infinite where two rows coincide, though the kernel's is not.
_MAX_COSINE = 1 - 1e-15
_UNITS_AT_ONCE = 4096


def network_kernel(
    x1: Any,
    x2: Any = None,
    *,
    activation: str = "relu",
    lengthscale: float = 1.0,
    bias_std: float = 1.0,
    width: int | None = None,
    seed: int = 0,
) -> NDArray[np.float64]:
    r"""Compute the prior covariance of a network with one hidden layer.

    .. math::

        k(x, x') = \mathbb{E} \left[ \phi(w^\top x + b) \, \phi(w^\top x' + b) \right]

    Here a hidden unit has the weights w ~ N(0, I / l²) and the bias b ~ N(0, σ₀²). This is the
    covariance of a sum of K such units, whose output weights come from N(0, 1/K). An output bias
    would add its own variance. As K grows, the network becomes the Gaussian process with this
    kernel.

    Args:
        x1: inputs of shape (rows, features). A vector is taken for one column.
        x2: other inputs with the same features. Without them, `x1` is used twice.
        activation: the function φ, which is "relu", "erf" or "tanh".
        lengthscale: l, the length-scale of the weights' prior.
        bias_std: σ₀, the standard deviation of the biases' prior, which may be zero.
        width: K. If it is given, the mean over that many drawn units replaces the expectation.
        seed: the seed of those units.

    Returns:
        A float64 array of shape (rows of `x1`, rows of `x2`).

    Examples:
        >>> import pyro_mcd as mcd
        >>> exact = mcd.network_kernel([0.0, 1.0])
        >>> exact.round(3)
        array([[0.5  , 0.534],
               [0.534, 1.   ]])
        >>> wide = mcd.network_kernel([0.0, 1.0], width=100_000)
        >>> print(abs(wide - exact).max() < 0.05)
        True
    """
    check_choice("activation", activation, FEATURES)
    check_positive("lengthscale", lengthscale)
    if bias_std != 0:
        check_positive("bias_std", bias_std)
    first, second = _rows("x1", x1), _rows("x2", x1 if x2 is None else x2)
    if first.shape[1] != second.shape[1]:
        raise ValueError(f"x1 has {first.shape[1]} columns, but x2 has {second.shape[1]}")
    u, v = (augmented(x, lengthscale, bias_std) for x in (first, second))
    if width is None:
        return covariance(u, v, activation).numpy()
    generator = torch.Generator().manual_seed(check_count("seed", seed, minimum=0))
    feature, total = FEATURES[activation], u.new_zeros(len(u), len(v))
    for done in range(0, check_count("width", width), _UNITS_AT_ONCE):
        shape = u.shape[1], min(_UNITS_AT_ONCE, width - done)
        weights = torch.randn(shape, generator=generator, dtype=u.dtype)
        total += feature(u @ weights) @ feature(v @ weights).T
    return (total / width).numpy()


def augmented(x: Tensor, lengthscale: Tensor | float, bias_std: Tensor | float) -> Tensor:
    """u = (x / l, σ₀), so that a unit's input is u times a standard normal vector."""
    return torch.cat([x / lengthscale, bias_std * x.new_ones(x.shape[0], 1)], 1)


def covariance(u: Tensor, v: Tensor, activation: str) -> Tensor:
    return _expectation(u @ v.T, u.square().sum(1, True), v.square().sum(1), activation)


def variance(u: Tensor, activation: str) -> Tensor:
    """The diagonal of `covariance(u, u)`."""
    squares = u.square().sum(1)
    return _expectation(squares, squares, squares, activation)


def _expectation(uv: Tensor, uu: Tensor, vv: Tensor, activation: str) -> Tensor:
    if activation == "relu":
        norms = uu.sqrt() * vv.sqrt()
        cosine = (uv / norms.clamp_min(1e-300)).clamp(-_MAX_COSINE, _MAX_COSINE)
        angle = cosine.acos()
        return norms * (angle.sin() + (math.pi - angle) * cosine) / (2 * math.pi)
    terms = [(1.0, 1.0)] if activation == "erf" else _tanh_as_erfs()
    left, right = (
        [(weight, (s + 1 / (2 * slope**2)).rsqrt()) for weight, slope in terms] for s in (uu, vv)
    )
    total = torch.zeros_like(uv)
    for a, row_factor in left:
        scaled = uv * row_factor
        for b, column_factor in right:
            total = total.add((scaled * column_factor).clamp(-1, 1).asin(), alpha=a * b)
    return 2 / math.pi * total


@functools.cache
def _tanh_as_erfs() -> list[tuple[float, float]]:
    """Weights and slopes with tanh(z) ≈ Σ weight · erf(slope · z), to about 1e-6 for every z.

    Each pair of terms has a closed form. Quadrature would lose its accuracy for large inputs.
    """
    from scipy.optimize import least_squares
    from scipy.special import erf

    z = np.linspace(0, 12, 601)

    def solve(slopes: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        basis = erf(np.outer(z, slopes))
        weights = np.linalg.lstsq(basis, np.tanh(z), rcond=None)[0]
        return weights, 1e6 * (basis @ weights - np.tanh(z))

    slopes = least_squares(lambda s: solve(s)[1], np.geomspace(0.4, 1.9, ERF_TERMS)).x
    return list(zip(solve(slopes)[0].tolist(), slopes.tolist(), strict=True))


def _rows(name: str, x: Any) -> Tensor:
    values = torch.tensor(np.array(x.detach().cpu().numpy() if isinstance(x, Tensor) else x, float))
    if values.dim() not in (1, 2) or not values.isfinite().all():
        raise ValueError(f"{name} must be finite numbers of shape (rows, columns)")
    return values.unsqueeze(1) if values.dim() == 1 else values
