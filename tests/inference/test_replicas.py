import gc

import numpy as np
import pyro
import pytest
import torch
from scipy import stats
from torch import nn

import pyro_mcd as mcd
from pyro_mcd.inference import replica
from pyro_mcd.inference.elbo import elbo_terms
from pyro_mcd.inference.engine import compiler
from pyro_mcd.inference.engine.batches import Batches
from pyro_mcd.inference.engine.noise_buffer import NoiseBuffer, NoiseCounter, NoiseSource
from pyro_mcd.inference.engine.svi_step import SVIStep
from pyro_mcd.inference.engine.trainer import Trainer
from pyro_mcd.inference.layer_uses import per_example_uses
from pyro_mcd.inference.loop import train
from pyro_mcd.inference.replica import Replica
from pyro_mcd.inference.run import Run
from pyro_mcd.inference.schedule import ADAM_BETAS, Schedule
from pyro_mcd.models.mlp import MLP

SCHEDULE = Schedule(steps=12, batch_size=8, kl_warmup=0.5)
EAGER = Run(compile=False)


def replicas(guide=mcd.AutoDropout, net=lambda: MLP([3, 5, 2]), device="cpu", count=3):
    """Fits that differ in their start, rows, rate and prior."""
    torch.manual_seed(0)
    made = []
    for index in range(count):
        x, y = torch.randn(20 + index, 3).to(device), torch.randn(20 + index, 1).to(device)
        model = mcd.BNN(net(), 1.0 + index, "heteroscedastic", data_size=len(x)).to(device)
        rate = () if guide is mcd.AutoMeanField else (0.1 + 0.1 * index,)
        made.append(Replica(model, guide(model, *rate), x, y, seed=index))
    return made


def trained(fits, run=EAGER):
    records = train(fits, SCHEDULE, run)
    return [(r.terms, fit.guide.state_dict()) for r, fit in zip(records, fits, strict=True)]


def assert_same(first, second, tolerance=1e-4):
    torch.testing.assert_close(first, second, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("guide", [mcd.AutoDropout, mcd.AutoMeanField, mcd.AutoMixture])
def test_replicas_train_as_they_would_alone(guide):
    assert_same(trained(replicas(guide)), [trained([fit])[0] for fit in replicas(guide)])


def test_each_replica_follows_its_own_schedule():
    schedules = [Schedule(12, 8, rate, share) for rate, share in [(0.01, 0), (0.1, 1), (0.01, 0)]]
    together = [record.terms for record in train(replicas(), schedules, EAGER)]
    pairs = zip(replicas(), schedules, strict=True)
    assert_same(together, [train([fit], schedule, EAGER)[0].terms for fit, schedule in pairs], 1e-3)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("share_noise", [False, True])
def test_a_replicated_step_has_each_replicas_own_elbo_and_gradient(share_noise):
    fits = replicas()
    step = SVIStep(fits, Run(share_noise=share_noise))
    x, y = (part[0] for part in Batches(fits, 8).draw(1))
    step.measure(x[0], y[0], watches=False)
    source = NoiseSource(step.noise, [0, 1, 2], x)
    noise = [part[0, 0] if share_noise else part[0] for part in source.draw(1)]
    weights = torch.tensor([-1.0, 1.0])
    with pyro.validation_enabled(False):
        terms, gradient = step.gradient(x, y, *noise, weights, step.state[0], step.state[3:])
    for i, fit in enumerate(fits):
        buffer = NoiseBuffer(*(part if share_noise else part[i] for part in noise))
        own = elbo_terms(
            fit.model,
            fit.guide,
            x[i],
            y[i],
            noise=buffer,
            per_example=per_example_uses(fit.model, fit.guide, x[i]),
        )
        leaves = [fit.model.likelihood.log_noise, *fit.guide.parameters()]
        expected = torch.autograd.grad(own.kl - own.log_likelihood, leaves)
        torch.testing.assert_close(terms[i], torch.stack(own).detach())
        torch.testing.assert_close(gradient[i], torch.cat([g.flatten() for g in expected]))


@pytest.mark.usefixtures("float64")
def test_training_follows_torchs_adam_with_cosine_decay():
    x, y, net = torch.randn(8, 3), torch.randn(8, 1), nn.Linear(3, 1)
    model = mcd.BNN(net, likelihood=mcd.Gaussian(1.0))
    guide = mcd.AutoDropout(model, 0.0, scale=1e-12)
    train([Replica(model, guide, x, y, 0)], Schedule(30, 8, 0.1), EAGER)
    adam = torch.optim.Adam(net.parameters(), 0.1, ADAM_BETAS, weight_decay=1.0)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(adam, 30)
    for _ in range(30):
        adam.zero_grad()
        ((net(x) - y).square().sum() / 2).backward()
        adam.step()
        decay.step()
    assert_same(list(guide.parameters()), list(net.parameters()), 1e-6)


class Branching(MLP):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def test_a_network_that_cannot_be_batched_trains_one_by_one():
    def fits():
        return replicas(net=lambda: Branching([3, 5, 2]))

    assert_same(trained(fits()), [trained([fit])[0] for fit in fits()], 0)


def test_a_diverging_replica_is_reported_and_harms_no_other():
    fits = replicas()
    fits[1].y[3] = torch.inf
    records = train(fits, SCHEDULE, EAGER)
    assert [record.failure is None for record in records] == [True, False, True]
    assert_same([records[0].terms, records[2].terms], [t for t, _ in trained(replicas())[::2]], 0)


def test_each_epoch_holds_each_of_a_replicas_rows_once():
    x, first = torch.arange(30.0), replicas()[0]
    rows = [torch.arange(10), torch.arange(10, 25), torch.arange(20, 30)]
    batches = Batches(
        [Replica(first.model, first.guide, x, x, i, r) for i, r in enumerate(rows)], 6
    )
    drawn = torch.cat([batches.draw(steps)[0] for steps in (2, 3)]).transpose(0, 1).flatten(1)
    for seen, own in zip(drawn, rows, strict=True):
        epochs = seen.view(-1, len(own))
        assert (epochs.sort().values == own).all()
        assert not torch.equal(epochs[0], epochs[1])


def test_noise_buffers_hold_independent_standard_variates():
    measure = NoiseCounter()
    measure.uniforms, measure.normals = 5000, 5001
    uniform, normal = NoiseSource(measure, [1, 2], torch.empty(0)).draw(2)
    assert stats.kstest(uniform.flatten(), "uniform").pvalue > 0.01
    assert stats.kstest(normal.flatten(), "norm").pvalue > 0.01
    series = torch.cat([uniform.flatten(0, 1), normal.flatten(0, 1)[:, :5000]])
    assert np.abs(np.corrcoef(series) - np.eye(8)).max() < 0.05


@pytest.mark.slow
def test_memory_is_flat_over_a_long_fit():
    def live_tensors(steps):
        trainer.advance(steps)
        gc.collect()
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    with pyro.validation_enabled(False):
        trainer = Trainer(replicas(count=1), [Schedule(200, 8)], EAGER)
        assert live_tensors(20) >= live_tensors(100)


def test_a_step_that_cannot_be_traced_says_so_and_runs_eagerly():
    with pytest.warns(mcd.Notice, match="could not be compiled"):
        (record,) = train(replicas(net=lambda: Branching([3, 2]), count=1), SCHEDULE, Run(True))
    assert record.mode == "eager"


def test_bf16_stays_close_and_keeps_the_kl_in_float32():
    full, narrow = (train(replicas(), SCHEDULE, Run(False, bf16))[0].terms for bf16 in (0, 1))
    assert narrow[0, 1] == full[0, 1]
    assert narrow[0, 0] != full[0, 0]
    np.testing.assert_allclose(narrow, full, rtol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("guide", "count"), [(mcd.AutoDropout, 3), (mcd.AutoMixture, 1)])
def test_inductors_step_gives_the_eager_result_and_is_reused(guide, count, monkeypatch):
    monkeypatch.setattr(replica, "EXPENSIVE_MULTIPLICATIONS", 0)  # As for a large network.
    # Other rates, priors and data first: none of them may be frozen into the reused step.
    others = replicas(guide, count=count + 1)[1:]
    assert train(others, SCHEDULE, Run(compile=True))[0].mode == "compiled"
    monkeypatch.setattr(compiler, "_compile", None)
    monkeypatch.setattr(compiler, "_trace", None)
    compiled = trained(replicas(guide, count=count), Run(compile=True))
    assert_same(compiled, trained(replicas(guide, count=count)), 1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("guide", [mcd.AutoDropout, mcd.AutoMeanField])
def test_a_cuda_graph_gives_the_eager_result(guide):
    assert "CUDA graph" in train(replicas(guide, device="cuda"), SCHEDULE, Run(True))[0].mode
    fast, eager = (trained(replicas(guide, device="cuda"), e) for e in (Run(True), EAGER))
    assert_same(fast, eager, 1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("run", [EAGER, Run(compile=True)])
def test_no_cuda_step_waits_for_the_host(run):
    with pyro.validation_enabled(False):
        trainer = Trainer(replicas(device="cuda"), [SCHEDULE] * 3, run)
        trainer.step = trainer.fastest_step()
        trainer.advance(1)
        torch.cuda.set_sync_debug_mode("error")
        try:
            trainer.advance(SCHEDULE.steps - 1)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert np.isfinite(trainer.terms()).all()


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["full", "bf16"])
def test_fit_takes_cuda_and_predicts_there(quick_fit, line, precision):
    (x, y), (x_new, y_new) = line(500), line(200, seed=1)
    posterior = quick_fit(x, y, steps=600, ensemble=2, precision=precision)
    assert next(posterior.guide.parameters()).is_cuda
    assert posterior.predict(x_new).log_prob(y_new).mean() > -1.1
