import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from torch import nn

import pyro_mcd as mcd
from pyro_mcd._utils.global_state import threads
from pyro_mcd.inference.engine.trainer import Trainer


@pytest.fixture(autouse=True)
def _frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def wide():
    torch.manual_seed(0)
    hidden = nn.Linear(3, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(128, 1))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"net": wide()}, {"guide": AutoNormal}])
def test_every_method_gives_the_serial_answer_while_other_threads_fit(
    quick_fit, line, tmp_path, options
):
    x, y = line(40)
    posterior = quick_fit(x, y, steps=3, **options)
    own = {name: value for name, value in options.items() if name in ("net", "guide")}
    shared = [posterior.predict(x, 10)]

    def reloaded():
        path = tmp_path / str(threading.get_ident())
        posterior.save(path)
        return mcd.load(path, **own).predict(x, 10).std

    calls = [
        lambda: quick_fit(x, y, steps=110).predict(x, 10).std,
        lambda: posterior.predict(x, 20).interval(0.9),
        lambda: posterior.predict(x, 10, seed=1).sample(),
        lambda: posterior.predict_prior(x, 10).crps(y),
        lambda: (shared[0].std, shared[0].log_prob(y)),
        lambda: posterior.conformal(x, y, 10).interval(x),
        lambda: posterior.to_arviz(x, y, draws=10).posterior_predictive["y"].values,
        lambda: posterior.train_further(x, y, steps=2).tau,
        lambda: (posterior.tau, posterior.parameter_count, posterior.summary().to_string()),
        reloaded,
    ]
    calls += [lambda: posterior.mean_network()(posterior.encode(x)).tolist()] * ("guide" not in own)
    serial, state = [call() for call in calls], torch.get_rng_state()
    shared[0] = posterior.predict(x, 10)
    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(lambda call: call(), [call for call in calls for _ in range(2)]))
    np.testing.assert_equal(threaded, [answer for answer in serial for _ in range(2)])
    np.testing.assert_equal(calls[1](), serial[1])
    assert torch.equal(torch.get_rng_state(), state)


def test_a_prediction_does_not_wait_for_a_fit_to_end(quick_fit, line, monkeypatch):
    x, y = line(40)
    posterior, begun, served = quick_fit(x, y), threading.Event(), threading.Event()
    advance = Trainer.advance

    def until_served(self, steps):
        begun.set()
        if served.is_set():
            raise KeyboardInterrupt
        advance(self, steps)

    monkeypatch.setattr(Trainer, "advance", until_served)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (begun.wait(), posterior.predict(x, 10).mean, served.set()))
        with pytest.warns(mcd.Notice, match="Interrupted"):
            quick_fit(x, y, steps=5000, compile=False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("during_a_fit", [False, True])
def test_a_forked_child_fits_and_predicts_as_its_parent(quick_fit, line, during_a_fit):
    x, y = line(5000)
    posterior, codes = quick_fit(x[:40], y[:40], net=nn.Linear(3, 1), steps=2), []

    def results():
        return posterior.predict(x, 20).std, quick_fit(x[:40], y[:40], steps=2).predict(x, 20).std

    def fork(*_):
        child = multiprocessing.get_context("fork").Process(
            target=lambda: np.testing.assert_allclose(results(), expected, 1e-4, 1e-6)
        )
        child.start()
        child.join(30)
        child.kill()
        codes.append(child.exitcode)

    with threads(2):
        expected = results()
        torch.ones(10**6).exp()  # This starts OpenMP's workers, which the child will lack.
        quick_fit(x[:40], y[:40], steps=2, callback=fork) if during_a_fit else fork()
    assert codes == [0]
