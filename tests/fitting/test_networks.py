"""Convolutions, sequences and transformers, and the forms that their inputs come in."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import pyro_mcd as mcd
from pyro_mcd.tuning import plan, search


class Reader(nn.Module):
    def __init__(self, core):
        super().__init__()
        self.embed, self.core, self.out = nn.Embedding(6, 8, padding_idx=0), core, nn.Linear(8, 2)

    def forward(self, tokens, weights=None):
        states = self.core(self.embed(tokens.T))  # Time first.
        states = states[0] if isinstance(states, tuple) else states
        return self.out(states.mean(0)) * (1 if weights is None else weights[:, None])


def pictures():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 2))


def sentences(rows=120, length=5):
    tokens = np.random.default_rng(0).integers(1, 6, (rows, length))
    return tokens, (tokens == 3).any(1)


NETS = {
    "conv": pictures,
    "rnn": lambda: Reader(nn.RNN(8, 8)),
    "gru": lambda: Reader(nn.GRU(8, 4, bidirectional=True)),
    "lstm": lambda: Reader(nn.LSTM(8, 8, 2)),
    "transformer": lambda: Reader(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)),
}


@pytest.mark.slow
@pytest.mark.parametrize("guide", ["dropout", "mean-field"])
@pytest.mark.parametrize("name", NETS)
def test_it_learns_and_its_draws_are_functions(quick_fit, name, guide):
    x, y = sentences()
    if name == "conv":
        x = np.random.default_rng(0).normal(size=(len(y), 1, 5, 5)) + y[:, None, None, None]
    net = NETS[name]()
    before = copy.deepcopy(net.state_dict())
    fitted = quick_fit(x, y, net=net, guide=guide, steps=60, learning_rate=0.03)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert (fitted.predict(x, draws=8).labels == y).mean() > 0.9
    draws = fitted.predict(x[[0, 1, 0]], draws=8).mean_draws()
    np.testing.assert_allclose(draws[:, 0], draws[:, 2], atol=1e-6)
    np.testing.assert_allclose(fitted.predict(x[:1], 8).mean_draws()[:, 0], draws[:, 0], atol=1e-5)
    again = pickle.loads(pickle.dumps(fitted)).predict(x[[0, 1, 0]], draws=8)
    np.testing.assert_array_equal(again.mean_draws(), draws)


@pytest.mark.parametrize("name", ["gru", "lstm", "transformer"])
def test_draws_reach_layers_that_keep_their_weights_elsewhere(quick_fit, name):
    x, y = sentences()
    fitted = quick_fit(x, y, net=NETS[name](), layers="core", drop_rate=0.3, steps=2, ensemble=1)
    assert fitted.predict(x[:5], draws=10).epistemic_std.min() > 1e-3


@pytest.mark.parametrize("core", [nn.LSTM(8, 8, 2, dropout=0.5), nn.MultiheadAttention(8, 2, 0.5)])
def test_dropout_inside_a_fused_layer_is_skipped_and_reported(core):
    net = Reader(core)
    if isinstance(core, nn.MultiheadAttention):
        core.register_forward_pre_hook(lambda _, args: args * 3)
    model, x = mcd.BNN(net), torch.tensor(sentences(4)[0])
    with pytest.warns(mcd.Notice, match="own dropout"):
        output = model.outputs(model.initial_weights(), x)
    torch.testing.assert_close(output, net.eval()(x))


def test_padding_stays_as_it_is():
    model = mcd.BNN(nn.Sequential(nn.Embedding(3, 2, padding_idx=0), nn.Flatten()))
    (weight,) = mcd.AutoMeanField(model, init_scale=1.0)().values()
    assert model.outputs([weight], torch.tensor([[0], [1]])).ne(0).tolist() == [[0, 0], [1, 1]]


class Packed(Reader):
    def forward(self, batch):
        return super().forward(*(batch.values() if isinstance(batch, dict) else batch))


def test_tuples_and_dicts_give_the_same_fit_however_the_network_takes_them(quick_fit):
    tokens, y = sentences()
    pair = tokens, np.ones(len(y))
    named = dict(zip(["tokens", "weights"], pair, strict=True))
    results = []
    for kind, x in [
        (Reader, tokens),
        (Reader, pair),
        (Reader, named),
        (Packed, pair),
        (Packed, named),
    ]:
        torch.manual_seed(0)
        fitted = quick_fit(x, y, net=kind(nn.Linear(8, 8)), steps=5, ensemble=2)
        results.append(fitted.predict(x, draws=4).probs)
    np.testing.assert_allclose(results, [results[0]] * 5, atol=1e-6)
    assert fitted.to_arviz(named, y, draws=2).constant_data["x_tokens"].shape == tokens.shape
    with pytest.raises(ValueError, match=r"lacks \['weights'\]"):
        fitted.predict({"tokens": tokens})
    with pytest.raises(ValueError, match="differ in their number of rows"):
        fitted.predict(named | {"weights": np.ones(3)})
    with pytest.raises(ValueError, match="outside an embedding's 0 to 5"):
        _ = fitted.predict(named | {"tokens": tokens + 9}).probs


def test_several_inputs_are_tuned_and_compared():
    tokens, y = sentences(40)
    net, x = Reader(nn.Identity()), (tokens, np.ones(40))
    comparison = mcd.compare(x, y, ["dropout"], net=net, splits=2, steps=3, draws=4)
    assert comparison.table.candidates["dropout"] == 8


def test_integer_features_become_floats_and_sequences_may_change_length(quick_fit):
    tokens, y = sentences()
    net = nn.Linear(5, 2)
    first, second = (quick_fit(x, y, net=net).predict(tokens).probs for x in (tokens, tokens * 1.0))
    np.testing.assert_array_equal(first, second)
    reader = quick_fit(tokens, y, net=Reader(nn.Identity()))
    assert reader.predict(sentences(3, length=9)[0]).probs.shape == (3, 2)


def test_one_rate_spares_the_colour_channels(quick_fit):
    x, y = np.random.default_rng(0).normal(size=(30, 1, 5, 5)), np.arange(30) % 2 == 0
    fitted = quick_fit(x, y, net=pictures(), drop_rate=0.25, steps=1)
    assert fitted.guide.drop_rates() == {"net.0.weight": 0.0, "net.5.weight": 0.25}


def test_a_dear_network_gets_a_short_search_or_none_and_is_told(monkeypatch, line):
    monkeypatch.setattr(plan, "EXPENSIVE_MULTIPLICATIONS", 100)
    with pytest.warns(mcd.Notice, match="3 candidates of 3 steps"):
        fitted = mcd.fit(*line(), net=nn.Linear(3, 1), steps=12)
    assert (len(fitted.tuning.table), len(fitted.history)) == (3, 12)
    monkeypatch.setattr(search, "FIT_MULTIPLICATIONS", 100)
    with pytest.warns(mcd.Notice, match="too expensive to tune.*drop_rate"):
        assert mcd.fit(*line(), net=nn.Linear(3, 1), steps=12).tuning is None


@pytest.mark.slow
def test_a_loader_finds_the_exact_posterior_mean_with_its_own_count_of_rows(quick_fit, line):
    x, y = line(50)
    x = (x - x.mean(0)) / x.std(0)
    y = (y - y.mean()) / y.std()
    data = TensorDataset(torch.tensor(7 * x + 3), torch.tensor(y))
    loader = DataLoader(data, 32, shuffle=True, drop_last=True)
    options = {"hidden": (), "guide": "map", "lengthscale": 7.0, "likelihood": mcd.Gaussian(1.0)}
    fitted = mcd.fit(loader, **options, steps=500, learning_rate=0.02)
    ridge = x @ np.linalg.solve(x.T @ x + 49 * np.eye(3), x.T @ y)
    prediction = fitted.predict(DataLoader(data, 7), draws=2)
    np.testing.assert_allclose(prediction.mean, ridge, atol=0.06)
    np.testing.assert_allclose(prediction.mean, fitted.predict(7 * x + 3, 2).mean, atol=1e-6)
    with pytest.raises(ValueError, match="shuffle=False"):
        fitted.predict(loader)


class Ragged(IterableDataset):
    def __iter__(self):
        for length in (3, 9, 5):
            tokens, y = sentences(10 + length, length)
            yield {"tokens": torch.tensor(tokens), "answer": torch.tensor(y)}


def test_batches_of_dicts_may_differ_in_size_and_length():
    loader, net = DataLoader(Ragged(), batch_size=None), Reader(nn.Linear(8, 8))
    with pytest.warns(mcd.Notice, match="cannot be held out"):
        fitted = mcd.fit(loader, "answer", net=net, steps=40)
    assert fitted.model.data_size == 47
    answers = np.concatenate([batch["answer"] for batch in loader])
    assert (fitted.predict(loader, draws=20).labels == answers).mean() > 0.9
    with pytest.raises(ValueError, match="pass the target's key"):
        mcd.fit(loader, net=net)


def test_entropies_ranking_and_abstention(quick_fit, line):
    x, y = line(60)
    y = np.array(["a", "b", "c"])[np.digitize(y, [-1, 1])]
    prediction = quick_fit(x, y, drop_rate=0.3).predict(x, draws=50)
    total = stats.entropy(prediction.probs, axis=1)
    information = total - stats.entropy(prediction.mean_draws(), axis=2).mean(0)
    np.testing.assert_allclose(prediction.entropy, total)
    np.testing.assert_allclose(prediction.mutual_information, information, atol=1e-12)
    np.testing.assert_array_equal(prediction.most_informative(5), np.argsort(-information)[:5])
    for abstained, accuracy, threshold in prediction.abstention(y).to_numpy():
        answered = prediction.entropy <= threshold
        assert abstained == pytest.approx(1 - answered.mean())
        assert accuracy == pytest.approx((prediction.labels == y)[answered].mean())
    binary = quick_fit(x, y == "a", likelihood="bernoulli").predict(x)
    np.testing.assert_allclose(binary.entropy, stats.entropy(binary.probs, axis=1))


@pytest.mark.filterwarnings("ignore:y holds")
@pytest.mark.parametrize(
    "names", [("a", "b", "c", "new"), (0, 1, 2, 7), ("no", "yes", "yes", "new")]
)
def test_any_answer_to_an_unseen_class_is_wrong(quick_fit, line, names):
    x, y = line(60)
    y = np.array(names)[np.digitize(y, [-1, 1])]
    posterior = quick_fit(x, y, drop_rate=0.3)
    prediction = posterior.predict(x)
    y[::4] = names[-1]
    with pytest.warns(mcd.Notice, match="15 labels that are none of the model's classes"):
        curve = prediction.abstention(y)
    for _, accuracy, threshold in curve.to_numpy():
        answered = prediction.entropy <= threshold
        assert accuracy == pytest.approx((prediction.labels == y)[answered].mean())
    with pytest.raises(ValueError, match="no label of y is one of the model's classes"):
        prediction.abstention(np.full(len(y), 99))
    with pytest.warns(mcd.Notice, match="15 labels"):
        (drawn,) = mcd.plot_abstention(posterior, x, y).axes[0].lines
    assert drawn.get_ydata()[0] == pytest.approx((prediction.labels == y).mean(), abs=0.05)


@pytest.mark.parametrize(
    ("between", "learning_rate", "drop_rate"),
    [(nn.BatchNorm1d, 1e-3, 0.005), (nn.LayerNorm, 2.5e-4, 0.05)],
)
def test_a_large_networks_defaults_depend_on_batch_normalisation(
    line, between, learning_rate, drop_rate
):
    net = nn.Sequential(
        nn.Linear(3, 2000), between(2000), nn.Linear(2000, 2000), nn.Linear(2000, 1)
    )
    with pytest.warns(mcd.Notice, match="too few to tune"):
        settings = mcd.fit(*line(8), net=net, steps=1).settings
    assert settings.learning_rate == pytest.approx(learning_rate, rel=0.01)
    assert settings.drop_rate == drop_rate


@pytest.mark.parametrize("names", [None, ["a", "b", "c"]])
def test_a_network_may_have_outputs_for_classes_that_the_rows_lack(quick_fit, line, names):
    x, y = line()
    codes = 2 * (y > 0)
    labels = codes if names is None else pd.Categorical.from_codes(codes, names)
    with pytest.warns(mcd.Notice, match="only 2 of the classes"):
        posterior = quick_fit(x, labels, net=nn.Linear(3, 3), likelihood="categorical", steps=100)
    assert posterior.classes.tolist() == (names or [0, 1, 2])
    assert np.mean(posterior.predict(x).probs.argmax(1) == codes) > 0.85


def test_a_search_gives_each_notice_once(line):
    net = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.1), nn.Linear(4, 1))
    with pytest.warns(mcd.Notice, match="own dropout is skipped") as given:
        mcd.fit(*line(), net=net, steps=10)
    assert len(given) == 1
