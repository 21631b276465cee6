import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

import pyro_mcd as mcd

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
X = RNG.normal([0, 0, 0, 50], size=(40, 4))
Y = 10 + np.sin(X[:, 0]) + X[:, 1] + 0.3 * RNG.normal(size=40)
LABELS = np.array(["a", "b", "c"])[np.digitize(Y, [9.5, 10.5])]
IMAGES, TOKENS = RNG.normal(size=(40, 1, 6, 6)).astype(np.float32), RNG.integers(9, size=(40, 3))
DRAWS, ROWS = 11, ({0: torch.export.Dim.DYNAMIC},)


def regression(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([4]).to_event(1))
    scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(x @ w, scale), obs=y)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 3)

    def forward(self, x):
        heads = self.embed(x).unsqueeze(1)
        return self.head(nn.functional.scaled_dot_product_attention(heads, heads, heads)[:, 0, 0])


def convolution():
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, 3))


SHORT_CHAINS = {"chains": 2, "samples": 20, "thinning": 1}
CASES = {
    "ensemble": (X, Y, {"ensemble": 2, "bins": 4, "gate": 1.0, "likelihood": "heteroscedastic-t"}),
    "counts": (X, Y.round(), {"likelihood": "negative-binomial", "activation": "erf"}),
    "classes": (X.astype(np.float32), LABELS, {}),
    "images": (IMAGES, LABELS, {"net": convolution, "curvature": True}),
    "tokens": (TOKENS, LABELS, {"net": Reader, "curvature": True}),
    "effort": (X[:18], Y[:18], {"effort": "high", "steps": 500, "ensemble": 1} | SHORT_CHAINS),
    "model": (X, Y, {"model": regression, "guide": "laplace", "steps": 20}),
}


@pytest.fixture(scope="module")
def fitted(quick_fit, request):
    x, y, options = CASES[request.param]
    torch.manual_seed(0)
    options = options | ({"net": options["net"]()} if "net" in options else {})
    with warnings.catch_warnings(action="ignore", category=mcd.Notice):
        return (mcd.fit if "steps" in options else quick_fit)(x, y, **options), x


def exported(posterior, x, draws=DRAWS):
    functions = posterior.sample_functions(draws, noise=posterior.classes is None)
    return torch.export.export(functions, (posterior.encode(x[:5]),), dynamic_shapes=ROWS)


def check_against_predict(results, posterior, x):
    prediction = posterior.predict(x, DRAWS)
    if posterior.classes is not None:
        probs = torch.as_tensor(results[0]).softmax(-1)
        np.testing.assert_allclose(probs, prediction.mean_draws(), atol=1e-4)
        return
    means, noise = map(np.asarray, results)
    np.testing.assert_allclose(means, prediction.mean_draws(), rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(np.sqrt(means.var(0) + (noise**2).mean(0)), prediction.std, 1e-3)


@pytest.mark.parametrize("fitted", CASES, indirect=True)
def test_an_export_predicts_any_number_of_rows(fitted, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    posterior, x = fitted
    torch.export.save(program := exported(posterior, x), tmp_path / "f.pt2")
    loaded = torch.export.load(tmp_path / "f.pt2").module()
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Torch's own.
        torch.onnx.export(program, verbose=False).save(tmp_path / "f.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "f.onnx")
    for rows in (x[:1], x[10:23]):
        found = loaded(encoded := posterior.encode(rows))
        check_against_predict(found if isinstance(found, tuple) else [found], posterior, rows)
        check_against_predict(session.run(None, {"x": encoded.numpy()}), posterior, rows)


@pytest.mark.parametrize("fitted", ["ensemble", "images"], indirect=True)
def test_the_graph_does_not_grow_with_the_draws(fitted):
    few, many = (len(exported(*fitted, draws).graph.nodes) for draws in (12, 40))
    assert many == few
