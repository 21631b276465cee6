import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.nn import functional

import pyro_mcd as mcd

X = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
GROUP = torch.arange(12) % 4


def site(*shape, plate=0, **infer):
    """The site "s", whose first `plate` axes are plates."""
    prior = dist.Normal(0.0, 1.0).expand(shape[plate:]).to_event(len(shape) - plate)
    with pyro.plate_stack("plate", shape[:plate]):
        return pyro.sample("s", prior, infer=infer)


def other(name, *shape):
    return pyro.sample(name, dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape)))


def hidden():
    return (X @ other("first", 3, 5)).tanh()


def onward(units):
    return units.tanh() @ other("last", 5)


def cholesky():
    return pyro.sample("factor", dist.LKJCholesky(3))


CASES = {
    "x @ w": ("weight", lambda: onward(X @ site(3, 5))),
    "x @ w.T, rescaled": ("weight", lambda: onward(X @ (site(5, 3).T / 3))),
    "a product written out": ("weight", lambda: onward((X[..., None] * site(3, 5)).sum(-2))),
    "einsum": ("weight", lambda: onward(torch.einsum("ni,ij->nj", X, site(3, 5)))),
    "a layer's": ("weight", lambda: onward(functional.linear(X, site(5, 3)))),
    "a low-rank factor": ("weight", lambda: onward(X @ (site(3, 2) @ other("b", 2, 5)))),
    "in two plates": ("weight", lambda: onward(X @ site(3, 5, plate=2))),
    "a plate of hidden units": ("weight", lambda: hidden() @ site(5, 2, plate=1)),
    "an output vector": ("weight", lambda: hidden() @ site(5)),
    "added to a product": ("bias", lambda: onward(X @ other("w", 3, 5) + site(5))),
    "added as a row": ("bias", lambda: onward(X @ other("w", 3, 5) + site(1, 5))),
    "a layer's bias": ("bias", lambda: onward(functional.linear(X, other("w", 5, 3), site(5)))),
    "a normaliser's gain": ("bias", lambda: functional.layer_norm(hidden(), [5], site(5))),
    "group effects": ("latent", lambda: hidden().sum(-1) + site(4, plate=1)[GROUP]),
    "the same, with no plate": ("latent", lambda: hidden().sum(-1) + site(4)[GROUP]),
    "effects by output": ("latent", lambda: hidden() + site(5, plate=1)),
    "coefficients": ("latent", lambda: hidden().sum(-1) + X @ site(3)),
    "group slopes": ("latent", lambda: (X * site(4, 3, plate=1)[GROUP]).sum(-1)),
    "slopes, not centred": ("latent", lambda: X * (other("mean", 3) + 2 * site(4, 3))[GROUP]),
    "slopes, correlated": ("latent", lambda: X * (site(4, 3) @ cholesky().T)[GROUP]),
    "a design matrix's": ("latent", lambda: torch.eye(4)[GROUP] @ site(4, 2, plate=1)),
    "one for each row": ("latent", lambda: hidden().sum(-1) + site(12)),
    "a scalar": ("latent", lambda: hidden() + site()),
    "as the model says": ("latent", lambda: X @ site(3, 5, role="latent")),
}


def guide_of(mean, **options):
    def model():
        other("unused", 2, 2)
        value = mean()
        pyro.sample("y", dist.Normal(value, 1.0).to_event(), obs=torch.zeros_like(value))

    return mcd.AutoDropout(model, **options).setup()


@pytest.mark.parametrize("case", CASES)
def test_only_a_networks_sites_are_narrow(case):
    role, mean = CASES[case]
    row = guide_of(mean).summary().loc["s"]
    assert (row.role, row.scale) == (role, "learned" if role == "latent" else "fixed")
    assert (row.drop_rate > 0) == (role == "weight" and len(row["shape"]) > 1)


def test_the_rule_can_be_overridden():
    weight, effects = CASES["x @ w"][1], CASES["group slopes"][1]
    assert guide_of(weight, roles={"s": "latent"}).summary().scale["s"] == "learned"
    assert guide_of(effects, roles={"s": "bias"}).summary().scale["s"] == "fixed"
    assert guide_of(effects, drop_rate={"s": 0.25}).drop_rates()["s"] == 0.25
    with pytest.raises(ValueError, match="cannot be dropped"):
        guide_of(weight, roles={"s": "latent"}, drop_rate={"s": 0.1})
    with pytest.raises(ValueError, match=r"unknown sites \['t'\]"):
        guide_of(weight, roles={"t": "latent"})
    with pytest.raises(ValueError, match="role of site 's'"):
        guide_of(lambda: site(3, role="effect"))


@pytest.mark.parametrize(
    ("case", "earlier"), [("group slopes", "weight"), ("coefficients", "bias")]
)
def test_a_state_from_when_they_were_narrow_loads_as_it_was(case, earlier):
    old, new = guide_of(CASES[case][1], roles={"s": earlier}), guide_of(CASES[case][1])
    new.load_state_dict(old.state_dict())
    assert new.summary().equals(old.summary())
    torch.testing.assert_close(new.quantiles([0.01, 0.7]), old.quantiles([0.01, 0.7]))


TRAINED = torch.nn.Linear(5, 5)
LAYERS = {
    "alone": ("latent", lambda x: functional.linear(x, site(1, 3), other("b", 1))),
    "its bias": ("latent", lambda x: functional.linear(x, other("w", 1, 3), site(1))),
    "under a link": ("latent", lambda x: (x @ site(3, 4)).softmax(-1)),
    "on fixed features": ("latent", lambda x: (x @ torch.ones(3, 5)).cos() @ site(5, 1)),
    "beside a network": ("latent", lambda x: onward(x @ other("w", 3, 5)) + (x @ site(3, 1))[:, 0]),
    "with correlated outputs": ("latent", lambda x: x @ site(3, 3) @ cholesky()),
    "before a trained layer": ("weight", lambda x: TRAINED((x @ site(3, 5)).relu())),
    "after one": ("weight", lambda x: TRAINED(x.repeat(1, 2)[:, :5]).relu() @ site(5, 1)),
    "before a sum": ("weight", lambda x: (x @ site(3, 5)).tanh() * other("v", 5)),
    "recurrent": ("weight", lambda x: (x @ (w := site(3, 3))).tanh() @ w),
}


@pytest.mark.parametrize("case", LAYERS)
def test_a_layer_holds_weights_only_beside_hidden_units(case):
    role, mean = LAYERS[case]

    def model(x, y=None):
        pyro.sample("y", dist.Normal(mean(x).reshape(len(x), -1)[:, 0], 1.0), obs=y)

    draws = {name: value[None].expand(4, *value.shape) for name, value in sites_of(model).items()}
    assert mcd.as_posterior(model, draws, X, X[:, 0]).summary().role["s"] == role


def sites_of(model):
    trace = pyro.poutine.trace(model).get_trace(X, X[:, 0])
    return {name: trace.nodes[name]["value"] for name in trace.stochastic_nodes}
