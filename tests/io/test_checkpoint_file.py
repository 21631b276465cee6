import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_mcd as mcd
from pyro_mcd.io.checkpoint_file import Checkpoint


class PowerCut(BaseException):
    pass


def normalised():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 1))


def check_same(first, second, x):
    pd.testing.assert_frame_equal(first.history, second.history, check_exact=True)
    np.testing.assert_array_equal(first.predict(x, 5).sample(), second.predict(x, 5).sample())


def cut_once(monkeypatch, fit):
    """Stop the fit just after it has first kept some steps."""
    record = Checkpoint.record

    def record_and_stop(self, seed, trainer):
        assert trainer.steps_taken < trainer.steps
        record(self, seed, trainer)
        raise PowerCut

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "record", record_and_stop)
        with pytest.raises(PowerCut):
            fit()


@pytest.mark.parametrize(
    "options",
    [
        {"ensemble": 2, "likelihood": "heteroscedastic"},
        {"guide": "mean-field", "net": normalised(), "lengthscale": "learned"},
        {"guide": AutoNormal, "hidden": ()},
    ],
)
def test_a_resumed_fit_ends_where_an_unbroken_one_does(
    quick_fit, line, tmp_path, monkeypatch, options
):
    x, y = line(70)
    options = options | {"steps": 130, "batch_size": 16}
    cut_once(monkeypatch, lambda: quick_fit(x, y, checkpoint=tmp_path / "c", **options))
    check_same(quick_fit(x, y, checkpoint=tmp_path / "c", **options), quick_fit(x, y, **options), x)


def test_a_shuffled_loader_resumes_in_the_middle_of_an_epoch(line, tmp_path, monkeypatch, fixed):
    x, y = line(70)
    loader = DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), 10, shuffle=True)

    def fit(**options):
        return mcd.fit(loader, **fixed | {"steps": 130} | options)

    cut_once(monkeypatch, lambda: fit(checkpoint=tmp_path / "c"))
    check_same(fit(checkpoint=tmp_path / "c"), fit(), x)


class Interruptible(nn.Linear):
    """Ctrl-C comes in the middle of its training step of this number."""

    steps_left = None

    def forward(self, x):
        if Interruptible.steps_left is not None:
            Interruptible.steps_left -= self.training
            if not Interruptible.steps_left:
                Interruptible.steps_left = None
                raise KeyboardInterrupt
        return super().forward(x)


@pytest.mark.slow
@pytest.mark.parametrize("mid_step", [False, True])
def test_after_ctrl_c_the_same_call_goes_on_from_the_last_check(
    quick_fit, line, tmp_path, mid_step
):
    x, y = line(30)
    options, seen = {"net": Interruptible(3, 1), "steps": 210, "validation": line(9, 1)}, []

    def callback(step, scores):
        seen.append(step)
        if seen == [100] and not mid_step:
            raise KeyboardInterrupt
        Interruptible.steps_left = 5 if seen == [100] else None

    with pytest.warns(mcd.Notice, match=f"Interrupted after {104 if mid_step else 100}"):
        quick_fit(x, y, checkpoint=tmp_path / "c", callback=callback, **options)
    resumed = quick_fit(x, y, checkpoint=tmp_path / "c", callback=callback, **options)
    assert seen == [100, 200, 210]
    with pytest.raises(ValueError, match="other validation rows"):
        quick_fit(x, y, checkpoint=tmp_path / "c", **options | {"validation": line(9, 2)})
    check_same(resumed, quick_fit(x, y, **options), x)


@pytest.mark.slow
@pytest.mark.parametrize("streamed", [False, True])
def test_a_fit_that_a_callback_stopped_stays_stopped(line, tmp_path, fixed, streamed):
    (x, y), seen = line(30), []
    rows = [DataLoader(TensorDataset(*map(torch.tensor, (x, y))), 30, True)] if streamed else [x, y]
    # It is stopped in the warm-up of its noise.
    options = fixed | {"likelihood": "heteroscedastic", "ensemble": 2, "validation": line(9, 1)}
    options |= {"steps": 110 if streamed else 1000}

    def fit(**more):
        return mcd.fit(*rows, **options, **more)

    def callback(step, scores):
        seen.append(step)
        return True

    first, again = (fit(checkpoint=tmp_path / "c", callback=callback) for _ in range(2))
    assert (seen, first.history.validation_log_density.count()) == ([100], 2)
    check_same(first, again, x)
    if not streamed:
        check_same(fit(checkpoint=tmp_path / "c"), fit(), x)


@pytest.mark.slow
def test_the_search_is_not_repeated(line, tmp_path, monkeypatch):
    x, y = line()
    options = {"hidden": (4,), "steps": 5, "likelihood": "gaussian", "checkpoint": tmp_path / "c"}
    first = mcd.fit(x, y, **options)
    monkeypatch.delattr("pyro_mcd.methods.svi.method.choose")
    check_same(mcd.fit(x, y, **options), first, x)


def test_another_fits_checkpoint_is_left_alone(quick_fit, line, tmp_path):
    x, y = line()
    path = tmp_path / "c"
    quick_fit(x, y, checkpoint=path)
    before = path.read_bytes()
    for other, cause in [
        ({"y": y + 1}, "other rows"),
        ({"seed": 1}, "its seed was 0, and yours is 1"),
        ({"steps": 21}, "its steps was 20, and yours is 21"),
    ]:
        with pytest.raises(ValueError, match=cause):
            quick_fit(**{"x": x, "y": y, "checkpoint": path} | other)
    assert path.read_bytes() == before


def with_backbone(backbone=0, head=0, frozen=(0,)):
    layers = []
    for seed, shape in [(backbone, (3, 4)), (9, (4, 4)), (head, (4, 1))]:
        torch.manual_seed(seed)
        layers.append(nn.Linear(*shape).requires_grad_(len(layers) not in frozen))
    return nn.Sequential(*layers)


def test_a_checkpoint_knows_its_networks_weights(quick_fit, line, tmp_path):
    x, y = line()
    path = tmp_path / "c"
    first, before = quick_fit(x, y, net=with_backbone(), checkpoint=path), path.read_bytes()
    for net, cause in [
        (with_backbone(backbone=1), "other frozen weights or buffers, first at '0.weight'"),
        (with_backbone(frozen=(0, 1)), "other frozen weights"),
        (with_backbone(frozen=()), "other frozen weights"),
    ]:
        with pytest.raises(ValueError, match=cause):
            quick_fit(x, y, net=net, checkpoint=path)
    assert path.read_bytes() == before
    with pytest.warns(mcd.Notice, match="began from other weights"):
        check_same(quick_fit(x, y, net=with_backbone(head=1), checkpoint=path), first, x)


SCRIPT = """
import sys, numpy as np, pyro_mcd as mcd
x = np.linspace(0, 1, 50)
options = dict(hidden=(8,), drop_rate=0.1, lengthscale=1.0, likelihood="gaussian", steps=6000)
mcd.fit(x, x**2, checkpoint=sys.argv[1], checkpoint_seconds=0.01, **options).save(sys.argv[2])
"""


@pytest.mark.slow
def test_a_killed_process_resumes(tmp_path):
    def start(name):
        files = tmp_path / f"{name}.checkpoint", tmp_path / name
        return subprocess.Popen([sys.executable, "-c", SCRIPT, *files])

    doomed, kept = start("killed"), tmp_path / "killed.checkpoint"
    while doomed.poll() is None and not (kept.exists() and kept.stat().st_size > 8000):
        pass
    doomed.kill()
    assert doomed.wait() != 0
    assert [run.wait() for run in [start("killed"), start("unbroken")]] == [0, 0]
    check_same(mcd.load(tmp_path / "killed"), mcd.load(tmp_path / "unbroken"), [0.5])


@pytest.mark.slow
@pytest.mark.parametrize("guide", ["dropout", "mean-field", AutoNormal])
def test_a_saved_posterior_trains_further_from_where_it_was(quick_fit, orchard, tmp_path, guide):
    table, new = orchard(), orchard(seed=1)
    table["crop"], new["crop"] = 1000 * table.crop, 1000 * new.crop
    quick_fit(table, "crop", guide=guide, steps=10).save(tmp_path / "m")
    posterior = mcd.load(tmp_path / "m", guide=guide if callable(guide) else None)
    before = posterior.predict(new, 50).log_prob(new.crop)

    still = posterior.train_further(table, "crop", steps=1, learning_rate=1e-9)
    np.testing.assert_allclose(still.predict(new, 50).log_prob(new.crop), before, atol=1e-4)
    longer = posterior.train_further(table, "crop", steps=100)
    assert longer.predict(new, 50).log_prob(new.crop).mean() > before.mean() + 0.1
    assert len(longer.history) == 110
    np.testing.assert_array_equal(posterior.predict(new, 50).log_prob(new.crop), before)
