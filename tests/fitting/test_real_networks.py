"""Networks and loaders as people write them for forecasting, physics, images and graphs."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_mcd as mcd
from pyro_mcd._utils.notices import collected_notices
from pyro_mcd.inference.loop import train
from pyro_mcd.inference.replica import Replica
from pyro_mcd.inference.run import Run
from pyro_mcd.inference.schedule import Schedule


class ForceField(nn.Module):
    """Its energy is linear in its weights, so its forces are too."""

    def __init__(self, marks_inputs=True):
        super().__init__()
        self.energy, self.marks_inputs = nn.Linear(2, 1), marks_inputs

    def forward(self, x):
        if self.marks_inputs:
            x = x.view(-1, 2)
            x.requires_grad = True
        energy = self.energy(x.cos()).sum()
        return -torch.autograd.grad(energy, x, create_graph=self.training)[0]


@pytest.mark.parametrize("marks_inputs", [True, False])
def test_a_network_that_takes_gradients_fits_and_predicts(quick_fit, marks_inputs, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 2))
    y = np.sin(x) * [1, 2] + 0.1 * rng.normal(size=x.shape)
    options = {"steps": 150, "learning_rate": 0.1, "standardise": False, "guide": "map"}
    posterior = quick_fit(x, y, net=ForceField(marks_inputs), **options)
    posterior.save(tmp_path / "m")
    curved = mcd.load(tmp_path / "m", net=ForceField(marks_inputs)).with_curvature(x, y)
    with torch.inference_mode():
        prediction = curved.predict(x, 400)
        assert prediction.mean.shape == x.shape
    np.testing.assert_allclose(prediction.mean, np.sin(x) * [1, 2], atol=0.06)
    # Bayesian linear regression, whose prior is negligible here.
    exact = np.abs(np.sin(x)) / np.sqrt(np.asarray(curved.tau) * (np.sin(x) ** 2).sum(0))
    np.testing.assert_allclose(prediction.epistemic_std, exact, rtol=0.15)


@pytest.mark.slow
def test_each_examples_own_noise_gives_such_a_network_its_true_elbo():
    torch.manual_seed(0)
    net = ForceField()
    net.energy = nn.Sequential(nn.Linear(2, 1, bias=False), nn.Tanh())
    model = mcd.BNN(net, likelihood=mcd.Gaussian(tau=1.0, outputs=2))
    guide = mcd.AutoMeanField(model, init_scale=1.0)
    x, y = torch.tensor([[1.0, 2.0]]).expand(100, 2), torch.zeros(100, 2)
    model(x)  # Its first run shows that it takes gradients.
    schedule = Schedule(steps=300, batch_size=100, learning_rate=1e-9, kl_warmup=0.0)
    (record,) = train([Replica(model, guide, x, y, 0)], schedule, Run(compile=False))
    weights = net.energy[0].weight.detach() + torch.randn(10**5, 2)
    forces = weights * x[0].sin() / (weights @ x[0].cos()).cosh()[:, None] ** 2
    expected = torch.distributions.Normal(forces, 1).log_prob(y[0]).sum(1).mean()
    assert record.per_example
    assert record.terms[:, 0].mean() / 100 == pytest.approx(expected.item(), abs=0.08)


class Forecaster(nn.Module):
    def __init__(self, level="mean", outputs=1):
        super().__init__()
        self.level, self.linear = level, nn.Linear(12, outputs)

    def forward(self, x):
        level = x[:, -1:] if self.level == "last" else x.mean(1, keepdim=True)
        spread = x.std(1, keepdim=True) if self.level == "mean and spread" else 1
        return self.linear((x - level) / spread) * spread + level


def windows(level, size=0.1, seed=0):
    noise = np.random.default_rng(seed).normal(size=212)
    series = level + size * (np.sin(np.arange(212) * np.pi / 6) + 0.2 * noise)
    rows = np.lib.stride_tricks.sliding_window_view(series, 13)
    return rows[:, :-1].copy(), rows[:, -1].copy()


@pytest.mark.filterwarnings("ignore:Your network gets x as it is")
@pytest.mark.parametrize("unit", [1, 1000])
def test_a_forecaster_follows_a_rise_in_level(quick_fit, unit):
    options = {"steps": 300, "drop_rate": 0.0, "learning_rate": 0.03}
    with pytest.warns(mcd.Notice, match="already in the units of y"):
        posterior = quick_fit(*windows(unit, unit / 10), net=Forecaster(), **options)
    x, y = windows(1.5 * unit, unit / 10, seed=1)
    lower, upper = (prediction := posterior.predict(x, 50)).interval(0.9)
    assert np.sqrt(np.mean((prediction.mean - y) ** 2)) < 0.03 * unit
    assert np.mean((lower < y) & (y < upper)) > 0.8
    assert np.mean(upper - lower) < 0.12 * unit  # The noise alone needs 0.066.


def linear(weights):
    layer = nn.Linear(12, 1, bias=False)
    layer.weight.data[0] = torch.tensor(weights)
    return layer


@pytest.mark.parametrize(
    ("make", "level", "size", "x_is_scaled", "keeps_units"),
    [
        *((lambda: Forecaster("last"), level, 0.1, False, True) for level in (0, 1)),
        *((lambda: Forecaster("mean and spread"), level, 100, False, True) for level in (0, 1e3)),
        (lambda: linear([1.0] + [0] * 11), 5, 2, False, True),  # Trained, on a period of 12.
        *((Forecaster, level, size, True, False) for level, size in [(0.3, 0.1), (0, 100)]),
        *((lambda: nn.Linear(12, 1), level, 0.01, True, False) for level in (0, 0.2)),
    ],
)
def test_targets_keep_their_units_only_if_the_network_has_them(
    quick_fit, make, level, size, x_is_scaled, keeps_units
):
    x, y = windows(level, size)
    x = (x - x.mean()) / x.std() if x_is_scaled else x
    for _ in range(3):
        with collected_notices():
            posterior = quick_fit(x, y, net=make(), guide="map", steps=1, compile=False)
        assert posterior.standardised["y"] != keeps_units


def test_a_checkpoint_keeps_the_units_in_which_it_began(quick_fit, tmp_path):
    x, y = windows(5, 2)
    first = quick_fit(x, y, net=linear([0.0] * 12), checkpoint=tmp_path / "c")
    with pytest.warns(mcd.Notice, match="began from other weights"):
        again = quick_fit(x, y, net=linear([1.0] + [0] * 11), checkpoint=tmp_path / "c")
    np.testing.assert_array_equal(again.predict(x, 5).mean, first.predict(x, 5).mean)


class TakesImage(nn.Sequential):
    def forward(self, image):
        return super().forward(image)


class TakesBatch(nn.Sequential):
    def forward(self, batch):
        return super().forward(batch["image"])


@pytest.mark.filterwarnings("ignore:.*(taken as classes|and not ..index', 'path)")
@pytest.mark.parametrize(
    ("kind", "extras"),
    [(nn.Sequential, False), (TakesBatch, False), (nn.Sequential, True), (TakesImage, True)],
)
def test_a_loader_of_dicts_fits_as_one_of_pairs(tmp_path, kind, extras):
    images, labels = torch.randn(12, 1, 4, 4), torch.arange(12) % 2
    rows = [
        {"image": images[i], "label": labels[i]} | ({"index": i, "path": "a.png"} if extras else {})
        for i in range(12)
    ]
    layers = nn.Conv2d(1, 2, 4), nn.Flatten()
    options = {"drop_rate": 0.1, "lengthscale": 1.0, "steps": 3}
    pairs = DataLoader(TensorDataset(images, labels), 6, True)
    expected = mcd.fit(pairs, net=nn.Sequential(*layers), **options).predict(images, 5).probs
    mcd.fit(DataLoader(rows, 6, True), "label", net=kind(*layers), **options).save(tmp_path / "m")
    loaded = mcd.load(tmp_path / "m", net=kind(*layers))
    for x in (DataLoader(rows, 6), {"image": images}):
        np.testing.assert_allclose(loaded.predict(x, 5).probs, expected, 1e-5)


def test_a_dict_that_leaves_doubt_is_refused(quick_fit, line):
    x, y = line()
    with pytest.raises(ValueError, match=r"keys \['a', 'b'\], but .* takes \['input'\]"):
        quick_fit({"a": x, "b": x}, y, net=nn.Linear(3, 1))
    with pytest.raises(ValueError, match="check its input width"):
        quick_fit({"a": x}, y, net=nn.Linear(4, 1))


class Auxiliary(nn.Linear):
    def forward(self, x):
        output = super().forward(x)
        return self.in_training(output) if self.training else output


class Picking(nn.Sequential):
    def forward(self, x):
        output = super().forward(x)
        return output[0] if self.training else output


@pytest.mark.parametrize("twice", [lambda t: (t, t), lambda t: torch.cat([t, t], 1)])
def test_another_output_in_training_is_named(quick_fit, line, twice):
    net = Auxiliary(3, 1)
    net.in_training = twice
    with pytest.raises(ValueError, match=r"in training mode, but rows of shape \(1,\) in eval"):
        quick_fit(*line(), net=net)
    net.in_training = lambda output: (output, output)
    assert len(quick_fit(*line(), net=Picking(net)).history) == 20


class OverEdges(nn.Linear):
    def forward(self, x, edge_index, batch=None):
        return super().forward(x.index_add(0, edge_index[1], x[edge_index[0]]))


class OverOneGraph(nn.Linear):
    def __init__(self, features, adjacency):
        super().__init__(3, 1)
        self.register_buffer("features", features)
        self.register_buffer("adjacency", adjacency)

    def forward(self, x):
        if x.is_floating_point():
            return super().forward(self.adjacency @ x)
        return super().forward(self.adjacency @ self.features)[x]


class OverPaddedGraphs(nn.Linear):
    def forward(self, features, adjacency):
        return super().forward(adjacency @ features).mean(1)


def test_graphs_are_refused_with_two_ways_that_work(quick_fit):
    x, y, edges = torch.randn(20, 3), torch.randn(20), torch.randint(20, (2, 30))
    graph, adjacency = SimpleNamespace(x=x, edge_index=edges), torch.rand(20, 20)
    for rows, targets, net, cause in [
        ((x, edges), y, OverEdges(3, 1), r"x\[0\] has 20, x\[1\] has 2"),
        ({"x": x, "edge_index": edges}, y, OverEdges(3, 1), "'edge_index'] has 2"),
        ((x, adjacency), y[:4], OverPaddedGraphs(3, 1), "20 rows and 4"),
        ([graph] * 20, y, OverEdges(3, 1), "holds graphs"),
        (DataLoader([0], None, True, collate_fn=lambda _: graph), y, OverEdges(3, 1), "graphs"),
        (x, y, OverOneGraph(x, adjacency), "20 rows together, but not on 2"),
    ]:
        with pytest.raises(ValueError, match=f"{cause}.* Pad many graphs"):
            mcd.fit(rows, None if isinstance(rows, DataLoader) else targets, net=net)
    padded = torch.randn(20, 5, 3), torch.rand(20, 5, 5)
    for rows, net in [(padded, OverPaddedGraphs(3, 1)), (range(20), OverOneGraph(x, adjacency))]:
        assert quick_fit(rows, y, net=net).predict(rows, 5).mean.shape == (20,)
