"""A Pyro model that cannot be served is told why."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro_models import X, Y, hierarchical, normal

import pyro_mcd as mcd


def observing(statement):
    def model(x, y=None):
        statement(x, y, x @ pyro.sample("beta", normal(3)))

    return model


def per_row(x, y, mean):
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(mean, 1.0)), 1.0), obs=y)


def counts_groups(x, y, mean):
    effect = pyro.sample("effect", normal(int(x[:, 0].max()) + 1))
    pyro.sample("y", dist.Normal(mean + effect[x[:, 0].long()], 1.0), obs=y)


def fixed_size(x, y, mean):
    with pyro.plate("data", 240):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def one_by_one(x, y, mean):
    for row in pyro.plate("data", len(x)):
        pyro.sample(f"y{row}", dist.Normal(mean[row], 1.0), obs=y[row])


def at(distribution, change=lambda y: y):
    return lambda x, y, f: pyro.sample("y", distribution(f, y), obs=y if y is None else change(y))


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        (per_row, "latent variable for each row"),
        (counts_groups, "write it as a constant"),
        (fixed_size, "fails on fewer rows"),
        (one_by_one, "at one site"),
        (lambda x, y, mean: pyro.factor("y", -(y - mean).square()), "observes nothing"),
        (at(lambda f, y: dist.Normal(f - f.mean(), 1.0)), "changes with the rows beside it"),
        (at(lambda f, y: dist.Normal(f + torch.rand(()), 1.0)), "from call to call"),
        (at(lambda f, y: dist.Normal(f[:, None], 1.0)), "broadcast against each other"),
        (at(lambda f, y: dist.Normal(f, 1.0), torch.exp), "must observe y itself"),
        (at(lambda f, y: dist.Normal(f + y, 1.0)), "fails without y"),
        (at(lambda f, y: dist.Normal(f if y is None else f + y, 1.0)), "depends on y"),
        (at(lambda f, y: dist.MultivariateNormal(f, torch.eye(len(f)))), "joint over the rows"),
        (at(lambda f, y: dist.LogNormal(f, 1.0)), "at row 0, which the LogNormal"),
        (lambda x, y, mean: x[:, 7], "fails on x as floats.*IndexError"),
    ],
)
def test_a_model_that_cannot_be_served_is_told_why(statement, cause):
    with pytest.raises(ValueError, match=cause):
        mcd.fit(X, Y, model=observing(statement))


@pytest.mark.parametrize(
    "options",
    [
        {"hidden": (4,)},
        {"lengthscale": 2.0},
        {"guide": "laplace", "curvature_prior": 1.0},
        {"guide": "gp"},
        {"standardise": True},
    ],
)
def test_keywords_that_would_be_ignored_are_refused(options):
    with pytest.raises(ValueError, match="model"):
        mcd.fit(X, Y, model=hierarchical, **options)
