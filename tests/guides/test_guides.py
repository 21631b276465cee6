import copy
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO
from pyro.nn import PyroModule, PyroSample
from pyro.optim import ClippedAdam
from torch import nn

import pyro_mcd as mcd

GUIDES = [mcd.AutoDropout, mcd.AutoMeanField, mcd.AutoConcreteDropout, mcd.AutoMixture]
X = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
Y = X @ torch.tensor([[1.0, 0.0], [-1.0, 0.5], [0.0, 2.0]])


def normal(*shape):
    return dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape))


def by_hand(x, y=None):
    w, b = pyro.sample("w", normal(3, 2)), pyro.sample("b", normal(2))
    noise = pyro.sample("noise", dist.LogNormal(-1.0, 0.5))
    with pyro.plate("data", len(x)):
        mean = (x.unsqueeze(-2) @ w).squeeze(-2) + b
        pyro.sample("obs", dist.Normal(mean, noise.unsqueeze(-1)).to_event(1), obs=y)


class AsModule(PyroModule):
    def __init__(self):
        super().__init__()
        self.layer = PyroModule[nn.Linear](3, 2)
        self.layer.weight = PyroSample(normal(2, 3))
        self.layer.bias = PyroSample(normal(2))

    def forward(self, x, y=None):
        mean = self.layer(x)
        with pyro.plate("data", len(x)):
            pyro.sample("obs", dist.Normal(mean, 0.3).to_event(1), obs=y)


def train(model, guide, *args, elbo=None, steps=100, lr=0.1):
    optimiser = ClippedAdam({"lr": lr, "lrd": 0.02 ** (1 / steps), "clip_norm": 1e9})
    svi = SVI(model, guide, optimiser, elbo or TraceMeanField_ELBO())
    for _ in range(steps):
        svi.step(*args)


def locs(guide):
    return [factor.loc.detach().clone() for factor in guide.factors.values()]


@pytest.mark.slow
@pytest.mark.parametrize("make_guide", GUIDES)
@pytest.mark.parametrize(
    ("make_model", "elbo"), [(lambda: by_hand, TraceMeanField_ELBO), (AsModule, Trace_ELBO)]
)
def test_stock_svi_trains_and_predictive_predicts(make_guide, make_model, elbo):
    model = make_model()
    guide = make_guide(model)
    train(model, guide, X, Y, elbo=elbo(), steps=120, lr=0.2)
    draws = Predictive(model, guide=guide, num_samples=40)(X)["obs"]
    assert draws.shape == (40, 40, 2)
    assert (draws.mean(0) - Y).square().mean() < 0.1 * Y.var()
    assert not pyro.get_param_store().keys()


def test_mean_field_recovers_the_conjugate_posterior():
    x = torch.linalg.qr(X).Q * torch.tensor([1.0, 2.0, 4.0])  # Orthogonal, so mean-field is exact.

    def model():
        w = pyro.sample("w", normal(3))
        pyro.sample("y", dist.Normal((x * w.unsqueeze(-2)).sum(-1), 1.0).to_event(1), obs=Y[:, 0])

    guide = mcd.AutoMeanField(model, init_scale=0.1)
    train(model, guide, elbo=TraceMeanField_ELBO(64, 0, vectorize_particles=True), steps=300)
    q, precision = guide.distributions()["w"], torch.tensor([2.0, 5.0, 17.0])
    torch.testing.assert_close(q.mean, x.T @ Y[:, 0] / precision, atol=0.04, rtol=0)
    torch.testing.assert_close(q.variance, 1 / precision, atol=0, rtol=0.1)


def test_a_zero_rate_gives_ridge_regression():
    model = mcd.BNN(nn.Linear(3, 2, bias=False), lengthscale=5.0, likelihood=mcd.Gaussian(2.0))
    guide = mcd.AutoDropout(model, 0.0, scale=1e-6)
    train(model, guide, X, Y, steps=250)
    ridge = torch.linalg.solve(X.T @ X + 25 / 2 * torch.eye(3), X.T @ Y)
    torch.testing.assert_close(locs(guide)[0].T, ridge, atol=1e-3, rtol=0)


def test_both_guides_start_at_the_same_random_point():
    starts = []
    for make_guide in GUIDES[:2]:
        pyro.set_rng_seed(1)
        guide = make_guide(by_hand).setup(X, Y)
        starts.append(locs(guide))
        assert isinstance(poutine.trace(guide).get_trace(X, Y).nodes["w"]["fn"], mcd.RowMixture)
    torch.testing.assert_close(*starts)
    assert starts[0][0].std() > 0.1


@pytest.mark.parametrize("make_guide", GUIDES)
@pytest.mark.parametrize("particles", [1, 4])
def test_the_kl_is_analytic_so_no_seed_changes_it(make_guide, particles):
    guide = make_guide(by_hand).setup(X, Y)
    priors_only = poutine.block(by_hand, hide=["obs"])
    elbo = TraceMeanField_ELBO(particles, max_plate_nesting=1, vectorize_particles=True)
    losses = [elbo.loss(priors_only, guide, X, Y) for _ in range(3)]
    assert losses == pytest.approx([TraceMeanField_ELBO().loss(priors_only, guide, X, Y)] * 3)


@pytest.mark.parametrize(
    "prior",
    [dist.Cauchy(0.0, 1.0), dist.Normal(0.0, 1.0).mask(torch.tensor(True)), dist.Gamma(2.0, 1.0)],
)
def test_a_sampled_kl_is_reported(prior):
    def model():
        pyro.sample("w", prior.expand([2, 3]).to_event(2))

    guide = mcd.AutoMeanField(model)
    with pytest.warns(mcd.Notice, match="by sampling"):
        loss = TraceMeanField_ELBO().loss(model, poutine.seed(guide.setup(), rng_seed=0))
    assert loss == pytest.approx(Trace_ELBO().loss(model, poutine.seed(guide, rng_seed=0)))


def test_scaling_the_guide_warms_up_the_kl():
    def model():
        pyro.sample("w", normal(2, 3))

    guide, elbo = mcd.AutoDropout(model), TraceMeanField_ELBO()
    full = elbo.loss(model, guide)
    assert elbo.loss(model, poutine.scale(guide, 0.25)) == pytest.approx(full / 4)
    with pytest.warns(mcd.Notice, match="from the guide only"):
        mcd.AutoDropout(poutine.scale(model, 0.25))()


def test_rows_follow_the_use_of_the_weight():
    def convolution():
        torch.conv1d(torch.ones(1, 3, 9), pyro.sample("w", normal(4, 3, 2)))

    def plates():
        with pyro.plate("inputs", 3, dim=-2), pyro.plate("outputs", 2, dim=-1):
            pyro.sample("w", dist.Normal(0.0, 1.0))

    cases = [
        (by_hand, "w", (X, Y), None, (2,)),
        (by_hand, "w", (X, Y), {"w": 0}, (1,)),
        (AsModule(), "layer.weight", (X, Y), None, (1,)),
        (convolution, "w", (), None, (1, 3)),
        (plates, "w", (), None, (2,)),
    ]
    for model, site, args, row_dims, along in cases:
        guide = mcd.AutoDropout(model, 0.3, scale=1e-12, row_dims=row_dims)
        off = torch.stack([guide(*args)[site].abs() < 1e-9 for _ in range(30)])
        rows = off.all(along)
        assert torch.equal(rows, off.any(along))
        assert (rows.any(1) & ~rows.all(1)).any()


def test_rates_by_site():
    assert mcd.AutoDropout(by_hand).setup(X, Y).drop_rates() == pytest.approx({"w": 0.05})
    guide = mcd.AutoDropout(by_hand, {"w": 0, "b": 0.25}).setup(X, Y)
    assert guide.drop_rates() == {"w": 0, "b": 0.25}
    with pytest.raises(ValueError, match=r"unknown sites \['W'\]"):
        mcd.AutoDropout(by_hand, {"W": 0.1})(X, Y)
    with pytest.raises(ValueError, match="constrained"):
        mcd.AutoDropout(by_hand, {"noise": 0.1})(X, Y)
    with pytest.raises(ValueError, match=r"\[0, 1\)"):
        mcd.AutoDropout(by_hand, {"w": 1.0})
    with pytest.warns(mcd.Notice, match="nothing is dropped"):
        mcd.AutoDropout(lambda: pyro.sample("w", normal(3)))()


@pytest.mark.parametrize("make_guide", GUIDES[:2])
def test_a_first_call_without_targets_does_not_make_them_latent(make_guide):
    with pytest.warns(mcd.Notice, match=r"takes \['obs'\] for its data"):
        assert list(make_guide(by_hand)(X)) == ["w", "b", "noise"]


def test_rows_that_span_a_plate_have_the_same_kl_sampled_and_analytic():
    def model():
        with pyro.plate("inputs", 3, dim=-2), pyro.plate("outputs", 4, dim=-1):
            pyro.sample("w", dist.Normal(0.0, 1.0))

    guide = mcd.AutoDropout(model, 0.3, scale=0.01)
    sampled = Trace_ELBO(20_000, 2, vectorize_particles=True).loss(model, guide)
    assert TraceMeanField_ELBO().loss(model, guide) == pytest.approx(sampled, abs=0.1)


def test_mixture_and_improper_priors_work_and_moving_supports_are_refused():
    def model():
        scales = dist.Normal(0.0, torch.tensor([0.1, 1.0]))
        mixture = dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), scales)
        pyro.sample("w", mixture.expand([3, 2]).to_event(2))
        pyro.sample("flat", dist.ImproperUniform(dist.constraints.positive, (), ()))

    def moving():
        inner = pyro.sample("inner", dist.Uniform(0, pyro.sample("top", dist.LogNormal(0.0, 1.0))))
        pyro.sample("y", dist.Normal(0.0, inner), obs=torch.ones(()))

    assert mcd.AutoDropout(model)()["flat"] > 0
    with pytest.raises(ValueError, match="support of site 'inner'"):
        mcd.AutoMeanField(moving)()


def test_a_weight_first_read_in_a_subsampled_plate_is_refused():
    class Late(AsModule):
        def forward(self, x, y):
            with pyro.plate("data", len(x), subsample_size=8) as rows:
                mean = self.layer.bias + x[rows, :2]
                pyro.sample("obs", dist.Normal(mean, 1.0).to_event(1), obs=y[rows])

    with pytest.raises(ValueError, match="Read it before entering the plate"):
        mcd.AutoMeanField(Late())(X, Y)


def test_subsampled_local_latents_are_scaled_and_use_the_models_rows():
    def model(rows):
        with pyro.plate("data", 6, subsample=rows):
            pyro.sample("z", dist.Normal(0.0, 1.0))

    halves = torch.arange(6).chunk(2)
    with pytest.raises(ValueError, match="create_plates"):
        mcd.AutoMeanField(model)(halves[0])
    guide = mcd.AutoMeanField(model, create_plates=lambda r: pyro.plate("data", 6, subsample=r))
    mean = sum(TraceMeanField_ELBO().loss(model, guide, rows) for rows in halves) / 2
    q = guide.distributions()["z"]
    exact = torch.distributions.kl_divergence(dist.Normal(q.loc, q.scale), dist.Normal(0.0, 1.0))
    assert mean == pytest.approx(exact.sum().item())


def test_a_discrete_latent_is_refused_by_name():
    with pytest.raises(ValueError, match="'coin' is discrete"):
        mcd.AutoMeanField(lambda: pyro.sample("coin", dist.Bernoulli(0.5)))()


@pytest.mark.parametrize("make_guide", GUIDES)
def test_copies_need_no_warm_up_call(make_guide):
    guide = copy.deepcopy(make_guide(by_hand))
    with pytest.raises(RuntimeError, match=r"guide\.setup"):
        guide.parameters()
    train(by_hand, guide, X, Y, steps=3)
    loaded = make_guide(by_hand)
    loaded.load_state_dict(guide.state_dict())
    trained = locs(guide)
    for other in (copy.deepcopy(guide), pickle.loads(pickle.dumps(guide)), loaded):
        torch.testing.assert_close(locs(other.setup(X, Y)), trained)
        train(by_hand, other, X, Y, steps=1)
        assert not torch.equal(locs(other)[0], trained[0])
    torch.testing.assert_close(locs(guide), trained)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("link", "tolerance"), [(torch.clone, 0.02), (torch.tanh, 0.2)])
def test_a_learned_rates_gradient_matches_enumeration(link, tolerance):
    x, y, weight = torch.tensor([0.5, 1.0, -0.5]), 1.7, torch.tensor([[0.8], [0.3], [-1.1]])

    def model():
        return pyro.sample("w", normal(3, 1))

    guide = mcd.AutoConcreteDropout(model, 0.2, scale=1e-9).setup()
    factor = guide.factors["/w"]
    factor.loc.data = weight

    def loss(w):
        return (link(w.squeeze(-1) @ x) - y).square()

    sampled = loss(guide.distributions()["w"].rsample((400_000,))).mean()
    masks = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 3)
    chances = torch.where(masks > 0, 1 - factor.rate_logit.sigmoid(), factor.rate_logit.sigmoid())
    exact = (chances.prod(1) * loss(masks[..., None] * factor.loc)).sum()
    assert sampled.item() == pytest.approx(exact.item(), rel=0.01)
    leaves = [factor.rate_logit, factor.loc]
    torch.testing.assert_close(
        torch.autograd.grad(sampled, leaves),
        torch.autograd.grad(exact, leaves),
        rtol=tolerance,
        atol=0,
    )


def test_the_mixtures_elbo_is_the_true_one():
    guide = mcd.AutoMixture(by_hand, 0.3, init_scale=0.4).setup(X, Y)
    priors_only = poutine.block(by_hand, hide=["obs"])
    sampled = Trace_ELBO(50_000, 1, vectorize_particles=True).loss(priors_only, guide, X[:1], Y[:1])
    assert TraceMeanField_ELBO().loss(priors_only, guide, X, Y) == pytest.approx(sampled, abs=0.04)
