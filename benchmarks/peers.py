"""What people use for regression with uncertainty. Each maps (x, y, x_new, seed) to a Gaussian.

They take standardised arrays in float64, and return the mean and variance of a new observation.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

Moments = tuple[Tensor, Tensor]

GP_TUNING_ROWS, GP_ROWS = 1000, 6000
HIDDEN, STEPS, BATCH, MEMBERS = 50, 4000, 64, 5


def ard_gp(x: Tensor, y: Tensor, x_new: Tensor, seed: int) -> Moments:
    """A length-scale for each input, with the RBF or Matérn 5/2 kernel, by marginal likelihood."""
    rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))[:GP_ROWS]
    x, y = x[rows], y[rows]
    fits = [_tuned_kernel(x[:GP_TUNING_ROWS], y[:GP_TUNING_ROWS], rbf) for rbf in (True, False)]
    _, logs, rbf = min(fits, key=lambda fit: fit[0])
    signal, noise = logs[-2:].exp()
    factor = torch.linalg.cholesky(_kernel(x, x, logs, rbf) + noise * torch.eye(len(x)))
    weights = torch.linalg.solve_triangular(factor, y[:, None], upper=False)[:, 0]
    means, variances = [], []
    for block in x_new.split(2000):
        reduced = torch.linalg.solve_triangular(factor, _kernel(x, block, logs, rbf), upper=False)
        means.append(weights @ reduced)
        variances.append((signal - reduced.square().sum(0)).clamp_min(0) + noise)
    return torch.cat(means), torch.cat(variances)


def _kernel(first: Tensor, second: Tensor, logs: Tensor, rbf: bool) -> Tensor:
    a, b = first / logs[:-2].exp(), second / logs[:-2].exp()
    squares = (a.square().sum(1, True) + b.square().sum(1) - 2 * a @ b.T).clamp_min(1e-30)
    if rbf:
        return (logs[-2] - squares / 2).exp()
    reach = (5 * squares).sqrt()
    return (1 + reach + reach.square() / 3) * (logs[-2] - reach).exp()


def _tuned_kernel(x: Tensor, y: Tensor, rbf: bool) -> tuple[float, Tensor, bool]:
    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        logs = torch.tensor(values, requires_grad=True)
        matrix = _kernel(x, x, logs, rbf) + logs[-1].exp() * torch.eye(len(x))
        factor = torch.linalg.cholesky(matrix.detach())
        inverse = torch.cholesky_inverse(factor)
        alpha = inverse @ y
        matrix.backward((inverse - torch.outer(alpha, alpha)) / 2)
        value = y @ alpha / 2 + factor.diagonal().log().sum()
        return float(value) / len(x), logs.grad.numpy() / len(x)

    start = np.log([3.0] * x.shape[1] + [1.0, 0.1])
    bounds = np.log([(1e-2, 1e3)] * x.shape[1] + [(1e-3, 1e3), (1e-6, 10)])
    options = {"maxiter": 40, "ftol": 1e-5}
    best = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return best.fun, torch.tensor(best.x), rbf


def _train(
    parameters: list[Tensor], loss: Callable[[Tensor], Tensor], rows: int, members: int = 1
) -> None:
    adam = torch.optim.Adam(parameters, 0.01, weight_decay=1e-4, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, STEPS)
    for batch in torch.randint(rows, (STEPS, members, BATCH)):
        adam.zero_grad()
        loss(batch).backward()
        adam.step()
        schedule.step()


def deep_ensemble(x: Tensor, y: Tensor, x_new: Tensor, seed: int) -> Moments:
    """Five ReLU networks that each give a mean and a variance, as in Lakshminarayanan et al."""
    torch.manual_seed(seed)
    x, y = x.float(), y.float()
    parameters = [
        ((2 * torch.rand(MEMBERS, size, outputs) - 1) / inputs**0.5).requires_grad_()
        for inputs, outputs in pairwise([x.shape[1], HIDDEN, 2])
        for size in (inputs, 1)
    ]

    def run(inputs: Tensor) -> Moments:
        first, first_bias, second, second_bias = parameters
        mean, spread = ((inputs @ first + first_bias).relu() @ second + second_bias).unbind(-1)
        return mean, functional.softplus(spread) + 1e-6

    def loss(batch: Tensor) -> Tensor:
        mean, variance = run(x[batch])
        return MEMBERS * functional.gaussian_nll_loss(mean, y[batch], variance)

    _train(parameters, loss, len(x), MEMBERS)
    with torch.no_grad():
        mean, variance = run(x_new.float())
    return mean.mean(0).double(), (variance.mean(0) + mean.var(0, correction=0)).double()


def laplace_torch(x: Tensor, y: Tensor, x_new: Tensor, seed: int) -> Moments:
    """One ReLU network, the full Gauss–Newton matrix, and the prior and noise by the evidence."""
    from laplace import Laplace

    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(x.shape[1], HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1)).double()
    y = y[:, None]
    _train([*net.parameters()], lambda batch: functional.mse_loss(net(x[batch]), y[batch]), len(x))
    laplace = Laplace(net, "regression", subset_of_weights="all", hessian_structure="full")
    laplace.fit(DataLoader(TensorDataset(x, y), 512))

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        logs = torch.tensor(values, requires_grad=True)
        value = -laplace.log_marginal_likelihood(*logs.exp().split(1)) / len(x)
        return value.item(), torch.autograd.grad(value, logs)[0].numpy()

    bounds = np.log([(1e-2, 1e3), (1e-3, 2.0)])
    best = minimize(loss, [0.0, -1.0], jac=True, method="L-BFGS-B", bounds=bounds)
    laplace.prior_precision, laplace.sigma_noise = torch.tensor(best.x).exp().split(1)
    moments = [laplace(block, pred_type="glm") for block in x_new.split(512)]
    mean, variance = (torch.cat(parts).detach().flatten() for parts in zip(*moments, strict=True))
    return mean, variance + laplace.sigma_noise**2


PEERS = {"ARD GP": ard_gp, "laplace-torch": laplace_torch, "deep ensemble": deep_ensemble}
