"""Rows in six groups, and the Pyro models that several tests fit."""

import numpy as np
import pyro
import pyro.distributions as dist

RNG = np.random.default_rng(0)
X = np.c_[np.arange(240) % 6, RNG.normal(size=(240, 2))]
EFFECTS = np.array([-1.0, -0.5, 0.0, 0.2, 0.5, 0.8])
Y = np.sin(X[:, 1]) + 0.5 * X[:, 2] + EFFECTS[X[:, 0].astype(int)] + 0.4 * RNG.normal(size=240)
FIXED = {"guide": "mean-field", "learning_rate": 0.05, "steps": 600}


def normal(*shape, scale=1.0):
    return dist.Normal(0.0, scale).expand(shape).to_event(len(shape))


def hierarchical(x, y=None):
    w1, b1 = pyro.sample("w1", normal(2, 8)), pyro.sample("b1", normal(8))
    w2, noise = pyro.sample("w2", normal(8, 1)), pyro.sample("noise", dist.HalfCauchy(1.0))
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    with pyro.plate("group", 6):
        effect = pyro.sample("effect", dist.Normal(0.0, spread))
    mean = ((x[:, 1:] @ w1 + b1).tanh() @ w2).squeeze(-1) + effect[x[:, 0].long()]
    with pyro.plate("data", len(x)):
        pyro.sample("obs", dist.Normal(mean, noise), obs=y)


def linear(observation=lambda mean: dist.Normal(mean, 0.5), scale=1.0, **plate):
    def model(x, y=None):
        beta = pyro.sample("beta", normal(x.shape[1], scale=scale))
        with pyro.plate("data", len(x), **plate) as rows:
            pyro.sample("y", observation(x[rows] @ beta), obs=None if y is None else y[rows])

    return model


def one_share(x, y=None):
    share = pyro.sample("share", dist.Beta(1.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Binomial(x, share), obs=y)
