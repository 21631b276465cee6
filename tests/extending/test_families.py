"""Guides that are written outside the package, with its public names alone."""

import copy
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Predictive, TraceMeanField_ELBO
from scipy import optimize, stats
from torch import nn

import pyro_mcd as mcd


class Learned(mcd.Family):
    learns_scales = True
    kind = dist.Normal

    def __init__(self, site, start=0.1):
        super().__init__(site)
        self.loc = nn.Parameter(site.start.clone())
        self.log_scale = nn.Parameter(torch.full_like(site.start, start).log())

    def forward(self):
        return self.kind(self.loc, self.log_scale.exp())


class Pointed(Learned):
    kind = dist.Laplace


class PlainTorch(Learned):
    kind = torch.distributions.Normal


class Heavy(Learned):
    """Its KL is sampled, and its sampler draws from a gamma distribution."""

    def forward(self):
        return dist.StudentT(5.0, self.loc, self.log_scale.exp())


class Scaled(dist.TorchDistribution):
    """Each row times one Gaussian factor, with a floor of noise on every weight."""

    has_rsample, arg_constraints, support = True, {}, dist.constraints.real

    def __init__(self, loc, spread, rows):
        self.loc, self.spread, self.rows = loc, spread, rows
        super().__init__(event_shape=loc.shape)

    def rsample(self, shape=()):
        factor = torch.empty(*shape, *self.rows)
        factor.normal_()  # Its result is not used, so the tensor itself has to be filled.
        return self.loc * (1 + self.spread * factor)


@torch.distributions.register_kl(Scaled, torch.distributions.Distribution)
def _scaled_kl(q, prior):
    return ((1 + q.spread**2) * q.loc**2 / prior.variance).sum() / 2


class GaussianDropout(mcd.Family):
    has_drop_rate = True

    def __init__(self, site, drop_rate=0.1):
        super().__init__(site)
        self.loc = nn.Parameter(site.start.clone())
        self.register_buffer("drop_rate", torch.tensor(drop_rate))

    def spread(self):
        return (self.drop_rate / (1 - self.drop_rate)).sqrt()

    def forward(self):
        return Scaled(self.loc, self.spread(), self.site.row_shape)

    def per_example(self, x):
        return (x * (1 + self.spread() * torch.randn_like(x))) @ self.loc.T


def best_spread(make, sd):
    """That of the family's member which is nearest to a Gaussian, by SciPy's entropy."""

    def kl(log_scale):
        return (q := make(np.exp(log_scale))).var() / (2 * sd**2) - q.entropy()

    return make(np.exp(optimize.minimize_scalar(kl).x)).std()


@pytest.mark.parametrize(
    ("family", "make"),
    [
        (Learned, partial(stats.norm, 0)),
        (PlainTorch, partial(stats.norm, 0)),
        (Pointed, partial(stats.laplace, 0)),
        (Heavy, partial(stats.t, 5, 0)),
    ],
)
def test_a_family_reaches_its_optimum(slope, family, make):
    posterior = slope.fit(guide=family, ensemble=2)
    mean, sd = slope.exact()
    assert slope.found(posterior) == pytest.approx((mean, best_spread(make, sd)), abs=0.03)
    assert posterior.records[0].mode == "compiled"
    first, second = (record.terms for record in posterior.records)
    assert abs(np.corrcoef(first[-500:, 0], second[-500:, 0])[0, 1]) < 0.2


def test_a_family_with_a_rate_and_noise_of_its_own(slope):
    posterior = slope.fit(guide=GaussianDropout, drop_rate=0.2)
    mean = slope.exact()[0] / 1.25  # The factor's second moment is 1 / (1 − p).
    assert slope.found(posterior) == pytest.approx((mean, mean / 2), abs=0.02)
    assert posterior.summary().loc["weight", "noise"] == "per example"
    assert posterior.guide.drop_rates() == pytest.approx({"net.weight": 0.2})
    assert posterior.records[0].mode == "compiled"


@pytest.mark.slow
def test_its_rate_is_tuned_with_the_budget_of_a_named_guide(line):
    options = {"hidden": (4,), "likelihood": "gaussian", "steps": 3, "splits": 2, "draws": 10}
    comparison = mcd.compare(*line(40), ["dropout", GaussianDropout], **options)
    named, own = (fits[0].tuning for fits in comparison.posteriors.values())
    assert own.replica_steps == named.replica_steps
    assert own.table["drop_rate"].nunique() > 3


SAMPLERS = {
    "normal": lambda: torch.randn(3, 2)[1, 1],
    "normal of tensors": lambda: torch.normal(torch.ones(()), torch.full((), 2.0)),
    "uniform": lambda: torch.rand((2,))[0],
    "integer": lambda: torch.randint(1, 4, (2,))[0],
    "Bernoulli": lambda: dist.Bernoulli(torch.tensor(0.3)).sample(),
    "categorical": lambda: dist.Categorical(torch.tensor([0.2, 0.1, 0.7])).sample(),
    "exponential": lambda: dist.Exponential(torch.tensor(2.0)).rsample(),
    "Laplace": lambda: dist.Laplace(torch.tensor(1.0), 1.0).rsample(),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_torchs_samplers_keep_their_distributions(name):
    class Drawn(Scaled):
        def rsample(self, shape=()):
            values = [SAMPLERS[name]().float() for _ in range(torch.Size(shape).numel())]
            return torch.stack(values).view(*shape, 1, 1)

    class Own(GaussianDropout):
        def forward(self):
            return Drawn(self.loc, 0.0, ())

    model, x = mcd.BNN(nn.Linear(1, 1, bias=False)), torch.ones(2, 1)
    posterior = mcd.as_posterior(model, mcd.AutoFamily(model, Own), x, torch.tensor([0.0, 1.0]))
    found = posterior.predict(x, draws=400).mean_draws()[:, 0].round(4)
    expected = np.array([float(SAMPLERS[name]()) for _ in range(400)]).round(4)
    assert stats.ks_2samp(found, expected, method="asymp").pvalue > 0.005


@pytest.mark.slow
def test_it_is_a_plain_pyro_guide_with_plates_and_constraints():
    y = torch.tensor([[1.0, 3.0, -2.0]])

    def model():
        pyro.sample("spread", dist.LogNormal(0.5, 0.3))
        with pyro.plate("group", 3, subsample_size=2) as rows:
            effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(effect, 1.0), obs=y[0, rows])

    guide = mcd.AutoFamily(model, Learned)
    adam = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.993})
    svi = SVI(model, guide, adam, TraceMeanField_ELBO())
    for _ in range(500):
        svi.step()
    low, median = guide.quantiles([stats.norm.cdf(-1), 0.5])["spread"].log()
    assert (median, median - low) == pytest.approx((0.5, 0.3), abs=0.02)
    assert guide.median()["effect"].tolist() == pytest.approx((y[0] / 2).tolist(), abs=0.2)
    assert guide.summary()["family"].tolist() == ["Learned", "Learned"]
    assert Predictive(model, guide=copy.deepcopy(guide), num_samples=2)()["spread"].shape[0] == 2


@pytest.mark.parametrize(
    ("name", "cls"), [("dropout", mcd.AutoDropout), ("mean-field", mcd.AutoMeanField)]
)
def test_a_class_is_its_name(line, name, cls):
    x, y = line(30)
    options = {"hidden": (4,), "likelihood": "gaussian", "steps": 2, "ensemble": 1}
    named, by_class = (mcd.fit(x, y, guide=guide, **options) for guide in (name, cls))
    assert repr(by_class) == repr(named)
    np.testing.assert_array_equal(by_class.predict(x).mean, named.predict(x).mean)


class Wider(mcd.AutoMeanField):
    def __init__(self, model):
        super().__init__(model, init_scale=0.5)


def mixed(model):
    return mcd.AutoFamily(model, lambda site: (Pointed if site.row_dim else Learned)(site, 0.2))


@pytest.mark.parametrize(
    ("guide", "passed", "name"),
    [
        (Learned, Learned, "Learned"),
        (partial(GaussianDropout, drop_rate=0.3), GaussianDropout, "GaussianDropout"),
        (Heavy, Heavy, "Heavy"),
        (Wider, Wider, "Wider"),
        (mixed, mixed, "Pointed, Learned"),
    ],
)
def test_a_file_names_its_classes(quick_fit, line, tmp_path, guide, passed, name):
    (x, y), path = line(30), tmp_path / "model"
    posterior = quick_fit(x, y, guide=guide, steps=3, curvature=True)
    posterior.save(path)
    with pytest.raises(ValueError, match=f"guide of your own \\({name}\\)"):
        mcd.load(path)
    for other in (PlainTorch, mcd.AutoDropout):
        with pytest.raises(ValueError, match="not the saved one"):
            mcd.load(path, guide=other)
    loaded = mcd.load(path, guide=passed)
    assert type(loaded.guide) is type(posterior.guide)
    np.testing.assert_array_equal(loaded.predict(x).std, posterior.predict(x).std)
    assert len(loaded.train_further(x, y, steps=2).history) == 5


def test_a_family_that_was_edited_does_not_load(quick_fit, line, tmp_path):
    quick_fit(*line(30), guide=Learned, steps=1).save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"'net.0.weight', but makes another distribution"):
        mcd.load(tmp_path / "model", guide=type("Learned", (Pointed,), {}))


class NoDensity(Scaled):
    pass


@torch.distributions.register_kl(NoDensity, torch.distributions.Distribution)
def _no_kl(q, prior):
    raise NotImplementedError


BAD = {
    "the shape": lambda loc: dist.Normal(loc.flatten(), 0.1),
    "no rsample": lambda loc: dist.VonMises(loc, 1.0),
    "must be a torch or Pyro distribution": lambda loc: loc,
    "needs a log_prob": lambda loc: NoDensity(loc, 0.1, loc.shape),
    "Draw no noise in forward": lambda loc: dist.Delta(loc * (torch.rand_like(loc) > 0.1)),
    "nothing would train": lambda loc: dist.Normal(loc, nn.Parameter(torch.ones(()))),
    "draws torch.float64": lambda loc: dist.Normal(loc.double(), 0.1),
    "failed: Expected parameter scale": lambda loc: dist.Normal(loc, -1.0, validate_args=True),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_definition_names_its_site(quick_fit, line, cause):
    class Bad(Learned):
        def forward(self):
            return BAD[cause](self.loc)

    with pytest.raises((ValueError, TypeError), match=f"site 'net.0.weight'.*{cause}"):
        quick_fit(*line(30), guide=Bad)


def test_a_rate_that_a_compiled_step_would_fix_is_refused(quick_fit, line):
    class Bad(Learned):
        has_drop_rate = True

        def __init__(self, site, drop_rate):
            super().__init__(site)
            self.drop_rate = drop_rate

    with pytest.raises(ValueError, match=r"site 'net.0.weight'.*the buffer 'drop_rate'"):
        quick_fit(*line(30), guide=Bad, drop_rate=0.1)


def test_a_function_of_a_site_is_told_how_to_be_a_guide(quick_fit, line):
    with pytest.raises(ValueError, match=r"AutoFamily\(model, it\)"):
        quick_fit(*line(30), guide=lambda site: Learned(site, 0.2))


def test_a_row_mixture_takes_any_sites_row_dim():
    class Dropped(Learned):
        def forward(self):
            rate = 0.25 if self.site.role == "weight" else 0.0
            return mcd.RowMixture(self.loc, 0.01, rate, row_dims=self.site.row_dim)

    model = mcd.BNN(nn.Sequential(nn.Conv1d(2, 3, 2), nn.Flatten(), nn.Linear(3, 2)))
    for q in mcd.AutoFamily(model, Dropped).distributions().values():
        loc = q.mean.detach()
        # A row is all the weights that leave one input, and each has one mask's entropy.
        masks = loc.shape[1] * stats.bernoulli(0.25).entropy() if loc.dim() > 1 else 0
        expected = loc.numel() * stats.norm(0, 0.01).entropy() + masks
        assert q.entropy().item() == pytest.approx(expected, rel=1e-4)


def test_a_wrong_per_example_method_names_its_site(quick_fit, line):
    class Bad(GaussianDropout):
        def per_example(self, x):
            return x

    with pytest.raises(ValueError, match=r"per_example for site 'net.0.weight'"):
        quick_fit(*line(30), guide=Bad, drop_rate=0.1)


def test_a_site_says_where_its_rows_lie():
    net = nn.Sequential(nn.Conv1d(2, 3, 5), nn.Linear(4, 6))
    filters, bias, matrix, _ = mcd.BNN(net).latent_sites()
    assert (filters.row_dim, filters.row_shape) == ((-3, -1), (1, 2, 1))
    assert (matrix.row_dim, matrix.row_shape, bias.row_dim) == (-2, (1, 4), None)
