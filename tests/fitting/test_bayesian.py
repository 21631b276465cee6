"""A network with a guide inside it, in a loop of the user's own."""

import copy
import pickle
from dataclasses import dataclass

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import pyro_mcd as mcd
from pyro_mcd.inference.elbo import elbo_terms
from pyro_mcd.inference.layer_uses import per_example_uses


class Noisy(mcd.Family):
    def __init__(self, site):
        super().__init__(site)
        self.loc = nn.Parameter(site.start.clone())

    def forward(self):
        return dist.Normal(self.loc, 0.1 * self.loc.abs() + 0.01 * torch.ones_like(self.site.start))


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.reader = nn.Embedding(9, 4, padding_idx=0), nn.GRU(4, 4, batch_first=True)
        self.norm, self.kind, self.size = nn.BatchNorm1d(4), nn.Linear(4, 3), nn.Linear(4, 1)

    def forward(self, tokens, *, shift=0.0):
        state = self.norm(self.reader(self.words(tokens))[1][0])
        return {"kind": self.kind(state) + shift, "rest": (self.size(state), None)}


def mlp(outputs=3):
    return nn.Sequential(nn.Linear(2, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, outputs))


def seeded(function, *args, **kwargs):
    torch.manual_seed(1)
    return function(*args, **kwargs)


@pytest.mark.parametrize(
    "options",
    [
        {"guide": "dropout", "drop_rate": 0.2, "lengthscale": 2.0},
        {"guide": mcd.AutoMeanField, "lengthscale": "learned"},
        {"guide": "mean-field", "lengthscale": {"net.0.weight": 3.0}},
        {"guide": "mixture", "layers": "last", "lengthscale": 0.5},
        {"guide": Noisy, "prior": dist.Normal(0.3, 0.5), "layers": "last"},
    ],
)
def test_its_loss_and_gradient_are_those_of_fit_and_of_pyro(float64, options):
    net, x, y = mcd.bayesian(mlp(), **options), torch.randn(6, 2), torch.randint(3, (6,))
    model, guide = net.posterior(x, y, "categorical", data_size=50).members[0]
    theirs = [p for p in (*model.parameters(), *guide.parameters()) if p.requires_grad]

    def own():
        return net.kl() + 50 * functional.cross_entropy(net(x), y)

    def of_fit():
        terms = elbo_terms(model, guide, x, y, per_example=uses)
        return terms.kl - terms.log_likelihood

    uses = per_example_uses(model, guide, x)
    assert uses
    stock = pyro.infer.TraceMeanField_ELBO().differentiable_loss
    for is_training, other in [(True, of_fit), (False, lambda: stock(model, guide, x, y))]:
        net.train(is_training)
        loss, expected = seeded(own), seeded(other)
        torch.testing.assert_close(loss, expected)
        gradients = torch.autograd.grad(loss, list(net.parameters()))
        torch.testing.assert_close(gradients, torch.autograd.grad(expected, theirs))


def test_it_starts_where_fit_does():
    net, x = nn.Sequential(nn.Conv1d(1, 2, 2), nn.Flatten(), nn.Linear(4, 1)), torch.randn(9, 1, 3)
    settings = {"drop_rate": 0.3, "lengthscale": 2.0}
    fitted = mcd.fit(x, x.sum((1, 2)), net=net, steps=1, learning_rate=1e-9, **settings)
    kl = mcd.bayesian(net, **settings).kl().item()
    assert kl == pytest.approx(fitted.history["kl"][0], rel=1e-5)


def test_a_kl_with_no_closed_form_is_sampled():
    prior = dist.StudentT(3.0, 0.0, 0.3)
    net = mcd.bayesian(nn.Linear(50, 20, bias=False), Noisy, prior=prior)
    (q,) = net.guide.distributions().values()
    expected = (-q.entropy() - prior.log_prob(q.sample((200,))).sum((1, 2)).mean()).item()
    assert np.mean([net.kl().item() for _ in range(50)]) == pytest.approx(expected, abs=15)


def test_it_trains_to_the_exact_posterior_of_a_linear_model():
    x = torch.linalg.qr(torch.randn(40, 2))[0] * torch.tensor([2.0, 6.0])
    y = x @ torch.tensor([1.0, -2.0]) + torch.randn(40)
    net = mcd.bayesian(nn.Linear(2, 1, bias=False), "mean-field", lengthscale=2.0)
    adam = torch.optim.Adam(net.parameters(), betas=(0.9, 0.9))
    for rate in np.geomspace(0.2, 0.002, 500):
        adam.param_groups[0]["lr"] = rate
        adam.zero_grad()
        ((net(x)[:, 0] - y).square().sum() / 2 + net.kl()).backward()
        adam.step()
    precision = x.square().sum(0) + 4
    prediction = net.posterior(x, y, mcd.Gaussian(1.0)).predict(torch.eye(2), draws=4000)
    np.testing.assert_allclose(prediction.mean, x.T @ y / precision, atol=0.05)
    np.testing.assert_allclose(prediction.epistemic_std, precision**-0.5, rtol=0.08)


@pytest.mark.parametrize("guide", ["dropout", Noisy])
def test_it_is_an_ordinary_module(guide):
    original, tokens = Heads(), torch.randint(9, (5, 3))
    before, net = copy.deepcopy(original.state_dict()), mcd.bayesian(original, guide)
    count = sum(parameter.numel() for parameter in original.parameters())
    assert sum(parameter.numel() for parameter in net.parameters()) == count
    assert sum(tensor.numel() for tensor in net.state_dict().values()) < count + 50
    fresh = [copy.deepcopy(net), pickle.loads(pickle.dumps(net)), mcd.bayesian(Heads(), guide)]
    fresh[-1].load_state_dict(net.state_dict())
    kl, output = net.kl(), seeded(net, tokens)
    (kl + output["kind"].square().sum() + output["rest"][0].sum()).backward()
    assert all(parameter.grad is not None for parameter in net.parameters())
    assert net.state_dict()["network.net.norm.num_batches_tracked"] == 1
    for other in [*fresh, copy.deepcopy(net), pickle.loads(pickle.dumps(net))]:
        torch.testing.assert_close(seeded(other, tokens), output)
    assert net.double()(tokens)["kind"].dtype == net.kl().dtype == torch.float64

    torch.testing.assert_close(original.state_dict(), before)
    assert all(parameter.requires_grad for parameter in original.parameters())


def test_examples_get_their_own_draws_only_in_training():
    net, x = mcd.bayesian(mlp(1), drop_rate=0.5), torch.ones(50, 2)
    with torch.inference_mode():
        assert net(x).std() > 0.05
    first, second = net.eval()(x), net(x)
    assert first.std() < 1e-6 < (first - second).abs().mean()
    assert mcd.bayesian(mlp(1), drop_rate=0.5, per_example=False)(x).std() < 1e-6


class Mixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.gate, self.last = (nn.Linear(4, 4, bias=False) for _ in range(3))
        nn.init.zeros_(self.gate.weight)

    def forward(self, x, edges=None, pooled=False):
        x = self.gate(self.first(x))
        x = self.last(x + (x.mean(0) if edges is None else x[edges[1]].sum(0)))
        return (x, x.mean(0)) if pooled else x


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, ["last.weight"]), ({"pooled": True}, []), ({"edges": torch.zeros(2, 3).long()}, [])],
)
def test_rows_that_meet_share_their_draw(options, expected):
    net = mcd.bayesian(Mixing())
    net(torch.randn(6, 4), **options)
    assert net.summary().query("noise == 'per example'").index.tolist() == expected


def test_a_network_may_take_another_path_later():
    class Tied(nn.Linear):
        def forward(self, x, way):
            return super().forward(x) if way == "in" else x @ self.weight

    net, x = mcd.bayesian(Tied(2, 2), "map"), torch.eye(2)
    there, back = net(x, "in") - net(0 * x, "in"), net(x, "out")
    torch.testing.assert_close(there.T, back)


def test_activation_checkpointing_replays_the_draw():
    net, x = mcd.bayesian(mlp()), torch.randn(4, 2)
    outputs = seeded(checkpoint, net, x, use_reentrant=False), seeded(net, x)
    gradients = [torch.autograd.grad(each.sum(), list(net.parameters())) for each in outputs]
    torch.testing.assert_close(*gradients)


class Blocks(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.wrap = nn.Linear(2, 2), nn.Linear(2, 1), wrap

    def block(self, x):
        return functional.dropout(self.first(x), 0.5).tanh()

    def forward(self, x):
        return self.last(self.wrap(self.block, self.wrap(self.block, x)))


@pytest.mark.filterwarnings("ignore:The network's own dropout")
def test_a_checkpoint_inside_it_runs_again_with_its_own_calls_draw():
    x, gradients = torch.randn(4, 2), []
    inner = mcd.bayesian(Blocks(lambda f, x: checkpoint(f, x, use_reentrant=False)), drop_rate=0.5)
    inner(x)
    for net in (inner, mcd.bayesian(Blocks(lambda f, x: f(x)), drop_rate=0.5, per_example=False)):
        loss = (seeded(net, x) * net(2 * x)).sum()
        gradients.append(torch.autograd.grad(loss, list(net.parameters())))
    torch.testing.assert_close(*gradients)
    net = mcd.bayesian(Blocks(lambda f, x: checkpoint(f, x, use_reentrant=True)))
    with pytest.raises(ValueError, match="use_reentrant=False"):
        net(x.requires_grad_())


class Scored(nn.Linear):
    def forward(self, x, loss):
        logits = super().forward(x)
        return {"loss": loss(logits, x[:, 0].gt(0).long()), "logits": logits}


@pytest.mark.parametrize(
    ("loss", "noise"),
    [
        (nn.CrossEntropyLoss(torch.tensor([1.0, 5.0])), "per example"),
        (lambda logits, y: (logits @ logits.T).logsumexp(1).mean(), "shared"),
        (lambda logits, y: logits.var(0).sum(), "shared"),
    ],
)
def test_its_own_loss_shares_a_draw_only_if_it_compares_rows(loss, noise):
    net = mcd.bayesian(Scored(3, 2))
    net(torch.randn(8, 3), loss)
    assert set(net.summary()["noise"]) == {noise}


def test_nodes_share_a_draw_even_if_the_first_few_have_no_edges():
    class Near(nn.Linear):
        def forward(self, x):
            return (torch.cdist(x, x) < 1).float() @ super().forward(x)

    net = mcd.bayesian(Near(1, 1))
    net(torch.tensor([0.0, 5, 10, 15, 15.5, 15.7])[:, None])
    assert set(net.summary()["noise"]) == {"shared"}


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.convolution = nn.Linear(4, 1), nn.Conv1d(1, 2, 2)

    def forward(self, x):
        return self.head(self.convolution(x).flatten(1))


@pytest.mark.parametrize(("given", "first"), [(0.5, 0.0), ((0.25, 0.5), 0.25)])
def test_the_input_layer_is_the_one_that_runs_first(given, first):
    plain, x = HeadFirst(), torch.randn(3, 1, 3)
    net, loaded = (mcd.bayesian(plain, drop_rate=given) for _ in range(2))
    net(x)
    loaded.load_state_dict(net.state_dict())
    loaded.sample(x, draws=1)
    for each in (net, loaded):
        rates, q = each.guide.drop_rates(), each.guide.distributions()
        assert (rates["net.head.weight"], rates["net.convolution.weight"]) == (0.5, first)
        torch.testing.assert_close([d.mean for d in q.values()], list(plain.parameters()))
    with pytest.raises(ValueError, match=r"pass drop_rate=\{'net.head.weight': 0.5"):
        mcd.bayesian(plain, "concrete-dropout", given)(x)


def test_it_holds_its_weights_once():
    net = mcd.bayesian(nn.Linear(300, 300)).double()
    assert len(pickle.dumps(net)) < 1.1 * 8 * 300 * 300


def test_a_layer_is_known_by_calling_linear():
    class Dense(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift, self.matrix = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.ones(2, 3))

        def forward(self, x):
            return functional.linear(x, self.matrix, self.shift)

    assert mcd.bayesian(Dense()).summary()["rows"].to_dict() == {"shift": 0, "matrix": 3}


@pytest.mark.parametrize("guide", ["dropout", "mean-field"])
def test_under_autocast_only_rounding_changes(guide):
    net, x, gradients = mcd.bayesian(mlp(), guide), torch.randn(20, 2), []
    for is_on in (True, False):
        with torch.autocast("cpu", enabled=is_on):
            loss = seeded(net, x).float().square().mean() + net.kl() / 100
            assert net.kl().dtype == torch.float32
        gradients.append(torch.autograd.grad(loss, list(net.parameters())))
    torch.testing.assert_close(*gradients, atol=0.02, rtol=0.05)


@dataclass
class Graph:
    x: torch.Tensor


def test_a_sample_takes_and_gives_objects_and_runs_its_fixed_part_once():
    class OnGraphs(nn.Sequential):
        def forward(self, graph):
            graph.x = super().forward(graph.x)
            return graph

    plain, graph, runs = OnGraphs(*mlp(2)), Graph(x := torch.randn(4, 2)), []
    expected = nn.Sequential(*plain)(x).expand(5, 4, 2)
    torch.testing.assert_close(mcd.bayesian(plain, "map").sample(graph, draws=5).x, expected)
    plain[0].register_forward_hook(lambda *_: runs.append(1))
    assert mcd.bayesian(plain, layers="last").sample(graph, draws=40).x.std(0).min() > 0.01
    assert (len(runs), graph.x is x) == (1, True)


def test_its_own_dropout_is_replaced():
    plain, x = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.5), nn.Linear(8, 1)), torch.randn(4, 2)
    net = mcd.bayesian(plain, drop_rate=0.0)
    with pytest.warns(mcd.Notice, match="own dropout is skipped"):
        output = net(x)
    torch.testing.assert_close(output, plain.eval()(x), atol=0.02, rtol=0)


def test_a_sample_has_a_function_for_each_draw():
    net, tokens = mcd.bayesian(Heads(), drop_rate=0.3), torch.randint(1, 9, (5, 3))
    state, generator = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    drawn = net.sample(tokens, draws=7, shift=100.0)
    assert (drawn["kind"].shape, drawn["rest"][0].shape) == ((7, 5, 3), (7, 5, 1))
    assert drawn["rest"][1] is None
    assert drawn["kind"].min() > 90
    assert drawn["kind"].std(0).min() > 0.005
    torch.testing.assert_close(
        net.sample(tokens[3:4], draws=7)["rest"][0], drawn["rest"][0][:, 3:4]
    )
    assert not net.sample(tokens, draws=7, seed=1)["rest"][0].allclose(drawn["rest"][0])
    torch.testing.assert_close(net.state_dict(), state)
    assert net.training
    assert torch.get_rng_state().equal(generator)


@pytest.mark.parametrize("unit", [1e-5, 1e4])
def test_each_output_gets_its_noise_in_any_units(unit):
    line, x, noise = nn.Linear(2, 2), torch.randn(1000, 2), unit * torch.tensor([0.05, 0.5])
    for parameter in line.parameters():
        parameter.data *= unit
    y = line(x).detach() + noise * torch.randn(1000, 2)
    y[::3, 0] = torch.nan
    prediction = mcd.bayesian(line, "map").posterior(x, y, "gaussian").predict(x[:1], draws=2)
    np.testing.assert_allclose(prediction.aleatoric_std[0], noise, rtol=0.08)


@pytest.mark.parametrize("guide", ["mean-field", Noisy])
def test_its_posterior_does_all_that_a_fit_does(tmp_path, guide):
    net, x = mcd.bayesian(mlp(1), guide), torch.randn(30, 2)
    y = x[:, 0] + 0.1 * torch.randn(30)
    posterior = net.posterior(x, y)
    prediction, drawn = posterior.predict(x, draws=300), net.sample(x, draws=300)[..., 0]
    np.testing.assert_allclose(prediction.epistemic_std, drawn.std(0), rtol=0.25)
    assert (np.abs(prediction.mean - drawn.mean(0).numpy()) < 0.4 * prediction.epistemic_std).all()
    for parameter in net.parameters():
        parameter.data += 1
    posterior.save(tmp_path / "model")
    own = {} if isinstance(guide, str) else {"guide": guide}
    loaded = mcd.load(tmp_path / "model", net=mlp(1), **own)
    np.testing.assert_array_equal(loaded.predict(x, draws=300).std, prediction.std)
    later = loaded.train_further(x, y, steps=30, learning_rate=0.03).with_curvature(x, y)
    assert later.predict(x, draws=20).log_prob(y).mean() > prediction.log_prob(y).mean()
    assert later.to_arviz(x, y, draws=3).log_likelihood["y"].shape == (1, 3, 30)
    assert later.sample_functions(2)(x).shape == (2, 30)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"guide": "nuts"}, "bayesian takes one of"),
        ({"guide": pyro.infer.autoguide.AutoNormal}, "bayesian takes one of"),
        ({"guide": "laplace"}, "curvature=True to posterior"),
        ({"guide": "mean-field", "drop_rate": 0.1}, "drop_rate has no meaning"),
    ],
)
def test_what_it_cannot_train_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        mcd.bayesian(mlp(), **options)
