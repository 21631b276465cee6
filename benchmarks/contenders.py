"""One training step of this library and of its peers, each as a function that takes n steps."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyro
import torch
from lenet import lenet
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroSample
from torch import Tensor, nn
from torch.nn import functional

import pyro_mcd as mcd
from pyro_mcd.guides.auto import AutoFamily
from pyro_mcd.guides.external import ExternalGuide
from pyro_mcd.inference.engine.trainer import Trainer
from pyro_mcd.inference.replica import Replica
from pyro_mcd.inference.run import Run
from pyro_mcd.inference.schedule import Schedule
from pyro_mcd.models.mlp import MLP

Steps = Callable[[int], object]
RATE, LEARNING_RATE, MAX_STEPS = 0.05, 1e-3, 20_000


@dataclass(frozen=True)
class Case:
    widths: tuple[int, ...]
    batch: int
    device: str
    replicas: int = 1
    rows: int = 10_000
    images: bool = False  # LeNet-5 takes the place of an MLP with these widths.

    @property
    def classifies(self) -> bool:
        return self.widths[-1] > 1

    def data(self, rows: int | None = None) -> tuple[Tensor, Tensor]:
        rows = rows or self.rows
        x = torch.randn(rows, self.widths[0], device=self.device)
        y = x[:, : self.widths[-1]].argmax(1) if self.classifies else x[:, :1].clone()
        return x.view(rows, 1, 28, 28) if self.images else x, y

    def loss(self, output: Tensor, y: Tensor) -> Tensor:
        return (functional.cross_entropy if self.classifies else functional.mse_loss)(output, y)


def plain_network(case: Case) -> nn.Module:
    """A network as a user might write it."""
    return lenet() if case.images else _stack(case, lambda i, o: [nn.Linear(i, o)])


def normalised_network(case: Case) -> nn.Module:
    inputs, units, outputs = case.widths
    return nn.Sequential(
        nn.Linear(inputs, units), nn.LayerNorm(units), nn.GELU(), nn.Linear(units, outputs)
    )


def built_in_network(case: Case) -> nn.Module:
    return MLP(case.widths)


def ours(
    case: Case,
    guide: Callable[..., nn.Module],
    run: Run,
    network: Callable[[Case], nn.Module] = built_in_network,
) -> Steps:
    """What `fit` runs, with its drawing of batches and noise. The peers get one fixed batch."""
    x, y = case.data()
    likelihood = "categorical" if case.classifies else "gaussian"
    replicas = []
    for seed in range(case.replicas):
        model = mcd.BNN(network(case), 1.0, likelihood, data_size=case.rows).to(case.device)
        made = guide(model)
        made = made if isinstance(made, AutoFamily) else ExternalGuide(made)
        # As in `fit`, a network of the user's has its cost counted.
        cost = None if network is built_in_network else model.weight_count
        replicas.append(Replica(model, made, x, y, seed, multiplications=cost))
    with pyro.validation_enabled(False):
        schedules = [Schedule(MAX_STEPS, case.batch, LEARNING_RATE)] * case.replicas
        trainer = Trainer(replicas, schedules, run)
        trainer.step = trainer.fastest_step()
    if run.compile is True and not trainer.step.mode.startswith("compiled"):
        raise RuntimeError(f"the step was not compiled: it is {trainer.step.mode}")

    def steps(count: int) -> None:
        if trainer.steps_taken + count > MAX_STEPS:
            raise RuntimeError("the schedule has run out of steps")
        with pyro.validation_enabled(False):
            trainer.advance(count)

    return steps


def _stack(case: Case, layer: Callable[[int, int], list[nn.Module]]) -> nn.Sequential:
    layers = [part for pair in pairwise(case.widths) for part in (*layer(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def dropout_network(case: Case) -> nn.Module:
    if case.images:
        return lenet(RATE).to(case.device)
    return _stack(case, lambda i, o: [nn.Dropout(RATE), nn.Linear(i, o)]).to(case.device)


def _adam_loop(net: nn.Module, loss: Callable[[], Tensor], decay: float) -> Steps:
    adam = torch.optim.Adam(net.parameters(), LEARNING_RATE, weight_decay=decay, fused=True)

    def steps(count: int) -> None:
        for _ in range(count):
            adam.zero_grad()
            loss().backward()
            adam.step()

    return steps


def hand_written(case: Case) -> Steps:
    net, (x, y) = dropout_network(case), case.data(case.batch)
    return _adam_loop(net, lambda: case.loss(net(x), y), decay=1 / case.rows)


def bayesian(case: Case, guide: str) -> Steps:
    net, (x, y) = mcd.bayesian(plain_network(case), guide).to(case.device), case.data(case.batch)
    return _adam_loop(net, lambda: case.loss(net(x), y) + net.kl() / case.rows, decay=0.0)


def bayesian_torch(case: Case) -> Steps:
    from bayesian_torch.layers import LinearReparameterization

    net = _stack(case, lambda i, o: [LinearReparameterization(i, o)]).to(case.device)
    x, y = case.data(case.batch)

    def loss() -> Tensor:
        output, kl = x, 0.0
        for layer in net:
            if isinstance(layer, nn.ReLU):
                output = layer(output)
            else:
                output, term = layer(output)
                kl = kl + term
        return case.loss(output, y) + kl / case.batch

    return _adam_loop(net, loss, decay=0.0)


def stock_pyro(case: Case) -> Steps:
    """A `PyroModule` network under `AutoNormal`, with Pyro's defaults, as its tutorials have it."""
    dist, zero = pyro.distributions, torch.zeros((), device=case.device)

    def layer(inputs: int, outputs: int) -> list[nn.Module]:
        linear = PyroModule[nn.Linear](inputs, outputs)
        linear.weight = PyroSample(dist.Normal(zero, 1.0).expand([outputs, inputs]).to_event(2))
        linear.bias = PyroSample(dist.Normal(zero, 1.0).expand([outputs]).to_event(1))
        return [linear]

    net = PyroModule[nn.Sequential](*_stack(case, layer))

    def model(x: Tensor, y: Tensor) -> None:
        output = net(x)
        with pyro.plate("data", len(x)), pyro.poutine.scale(scale=case.rows / len(x)):
            if case.classifies:
                pyro.sample("y", dist.Categorical(logits=output), obs=y)
            else:
                pyro.sample("y", dist.Normal(output, 0.3).to_event(1), obs=y)

    pyro.clear_param_store()
    svi = SVI(model, AutoNormal(model), pyro.optim.Adam({"lr": LEARNING_RATE}), Trace_ELBO())
    batch = case.data(case.batch)
    return lambda count: [svi.step(*batch) for _ in range(count)]


def numpyro_scan(case: Case) -> Steps:
    """`AutoNormal` with the steps inside `lax.scan`, and `vmap` over replicas."""
    import jax
    import numpyro
    from numpyro import distributions as dist

    x, y = (jax.numpy.asarray(np.asarray(part.cpu())) for part in case.data(case.batch))

    def model() -> None:
        units = x
        for index, shape in enumerate(pairwise(case.widths)):
            w = numpyro.sample(f"w{index}", dist.Normal().expand(shape).to_event(2))
            b = numpyro.sample(f"b{index}", dist.Normal().expand(shape[1:]).to_event(1))
            units = (jax.nn.relu(units) if index else units) @ w + b
        with numpyro.plate("data", len(x)), numpyro.handlers.scale(scale=case.rows / len(x)):
            if case.classifies:
                numpyro.sample("y", dist.Categorical(logits=units), obs=y)
            else:
                numpyro.sample("y", dist.Normal(units, 0.3).to_event(1), obs=y)

    guide, adam = numpyro.infer.autoguide.AutoNormal(model), numpyro.optim.Adam(LEARNING_RATE)
    svi = numpyro.infer.SVI(model, guide, adam, numpyro.infer.Trace_ELBO())
    state, update = svi.init(jax.random.PRNGKey(0)), svi.update
    if case.replicas > 1:
        state = jax.tree.map(lambda leaf: jax.numpy.stack([leaf] * case.replicas), state)
        keys = jax.random.split(jax.random.PRNGKey(1), case.replicas)
        state, update = state._replace(rng_key=keys), jax.vmap(update)
    scan = jax.jit(lambda s, n: jax.lax.scan(lambda s, _: update(s), s, length=n), static_argnums=1)

    def steps(count: int) -> None:
        nonlocal state
        state, _ = jax.block_until_ready(scan(state, count))

    return steps


def timed(work: Callable[[], object]) -> float:
    """Seconds until the work, and all that it queued on a GPU, is done."""
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start
