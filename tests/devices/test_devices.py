"""What a GPU needs, as far as the stand-in can show it."""

import gc
import weakref
from importlib import import_module
from unittest import mock

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from cuda_stand_in import DeviceFault, cuda_stand_in
from pyro.infer.autoguide import AutoNormal
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import pyro_mcd as mcd
from pyro_mcd._utils import devices
from pyro_mcd._utils.indices import checked_indices
from pyro_mcd.evaluation import experiment
from pyro_mcd.guides.auto import AutoFamily
from pyro_mcd.guides.named import TRAINED, guide_class
from pyro_mcd.inference import shard
from pyro_mcd.inference.engine import compiler, cuda_graph
from pyro_mcd.inference.engine.trainer import Trainer
from pyro_mcd.inference.replica import Replica
from pyro_mcd.inference.run import Run
from pyro_mcd.inference.schedule import Schedule
from pyro_mcd.likelihoods.base import as_likelihood
from pyro_mcd.likelihoods.named import LIKELIHOODS
from pyro_mcd.methods.sampling.potentials import NetworkPotential
from pyro_mcd.models.mlp import MLP
from pyro_mcd.predictive import member


@pytest.fixture
def gpus():
    with cuda_stand_in():
        yield


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.cuda)])
def any_gpu(request):
    if request.param == "stand-in":
        request.getfixturevalue("gpus")


on_gpus, on_any_gpu = map(pytest.mark.usefixtures, ("gpus", "any_gpu"))


@on_gpus
@pytest.mark.slow
@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("guide", TRAINED)
def test_a_step_never_waits_for_the_gpu(guide, likelihood):
    kind, count = as_likelihood(likelihood).kind, 1 + (len(guide) + len(likelihood)) % 2
    x = torch.ones(8, 3, device="cuda")
    y = x[:, 0].long() if kind == "class" else x[:, :1]
    net = MLP([3, 4, 2 if kind == "class" else as_likelihood(likelihood).width(1)], "silu", True)
    models = [mcd.BNN(net, 1.0, likelihood, data_size=8).cuda() for _ in range(count)]
    fits = [Replica(model, guide_class(guide)(model), x, y, 0) for model in models]
    with pyro.validation_enabled(False):
        trainer = Trainer(fits, [Schedule(2, 4)] * count, Run(compile=False))
        trainer.advance(1)
        torch.cuda.set_sync_debug_mode("error")
        trainer.advance(1)
    assert trainer.steps_taken == 2


@on_gpus
def test_a_graph_keeps_its_step_and_reads_new_inputs():
    step, state = nn.Identity(), torch.ones(1, device="cuda")
    step.forward = torch.add
    alive, launch = weakref.ref(step), cuda_graph.Launch(step, [0 * state], [state])
    del step
    gc.collect()
    assert alive() is not None
    assert launch(2 * state, state).item() == 3


@on_any_gpu
def test_a_failed_capture_leaves_the_stream_and_the_generator_usable():
    stream, state = torch.cuda.current_stream(), torch.ones(1, device="cuda")
    torch.manual_seed(0)
    expected = torch.rand_like(state)
    torch.manual_seed(0)
    with pytest.raises((RuntimeError, DeviceFault), match=r"captur|waits"):
        cuda_graph.Launch(lambda state: state * state.item(), [], [state])
    assert torch.cuda.current_stream() == stream
    assert torch.rand_like(state) == expected


@on_gpus
def test_a_process_takes_its_own_gpu_or_says_that_there_is_none(monkeypatch):
    monkeypatch.setattr(shard, "distributed", mock.Mock())  # The user has started the group.
    monkeypatch.setenv("LOCAL_RANK", "1")
    shard.Shard.join(devices.resolve_device("auto", distributed=True))
    assert torch.cuda.current_device() == 1
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(ValueError, match="LOCAL_RANK is 2, but this machine has 2 GPU"):
        devices.resolve_device("auto", distributed=True)
    with pytest.raises(ValueError, match="device is 'cuda:5', but"):
        devices.resolve_device("cuda:5")


@on_gpus
@pytest.mark.slow
def test_from_svi_seeds_a_gpu_that_no_argument_shows():
    def model():
        pyro.sample("z", dist.Normal(torch.zeros((), device="cuda:1"), 1.0))

    first, again, other = (
        mcd.from_svi(model, model, draws=2, seed=seed).posterior["z"].values for seed in (5, 5, 6)
    )
    assert (first == again).all()
    assert (first != other).all()


@on_gpus
@pytest.mark.slow
@pytest.mark.parametrize(
    ("guide", "width", "is_portable"),
    [("dropout+curvature", 4, True), ("mean-field", 4100, False), (AutoNormal, 4, False)],
)
def test_draws_are_the_same_on_any_device_where_the_manual_says_so(
    quick_fit, line, tmp_path, guide, width, is_portable
):
    x, y = line(20)
    own = {"guide": guide} if callable(guide) else {}
    rate = {"drop_rate": 0.1} if is_portable else {}
    posterior = quick_fit(x, y, guide=guide, hidden=(width,), steps=2, **rate)
    assert posterior.encode(x).is_cuda
    posterior.save(tmp_path / "model")
    moved = mcd.load(tmp_path / "model", device="cpu", **own)
    first, again, other = (p.predict(x, 4).mean_draws() for p in (posterior, posterior, moved))
    np.testing.assert_array_equal(first, again)
    assert np.allclose(first, other, atol=1e-4) == is_portable


@on_any_gpu
def test_functions_answer_where_their_input_is_and_groups_may_be_anywhere(quick_fit, line):
    x, y = map(torch.tensor, line(6))
    posterior = quick_fit(x.cuda(), y, steps=2, guide="dropout")
    functions = posterior.sample_functions(2)
    for rows in (x, x.cuda()):
        assert functions(rows).device == rows.device
    prediction, groups = posterior.predict(x.cuda(), 4), torch.arange(6) // 2
    np.testing.assert_array_equal(
        prediction.joint_log_prob(y.cuda(), groups.cuda()), prediction.joint_log_prob(y, groups)
    )


LOOKUPS = {
    "index": lambda table, index: table[index],
    "later axis": lambda table, index: table.T[None, :, index],
    "last axis": lambda table, index: table.T[None][..., index],
    "after a mask": lambda table, index: table.T[None][table[:1, :2] > 0, index],
    "assignment": lambda table, index: table.clone().__setitem__(index, 0.0),
    "embedding": lambda table, index: functional.embedding(index, table),
    "bag": lambda table, index: functional.embedding_bag(index[None], table),
    "one_hot": lambda table, index: functional.one_hot(index, num_classes=3),
    "index_select": lambda table, index: torch.index_select(table, dim=0, index=index),
    "gather": lambda table, index: table.gather(0, index[:, None]),
    "index_add_": lambda table, index: table.clone().index_add_(0, index, table[:2]),
    "take": lambda table, index: table[:, 0].take(index),
    "vmap": lambda table, index: torch.vmap(lambda one: table[one])(index[:, None]),
}


@on_any_gpu
@pytest.mark.parametrize("lookup", LOOKUPS)
def test_a_gpu_refuses_just_the_indices_that_a_cpu_refuses(lookup):
    def takes(value, device):
        table, index = torch.ones(3, 2, device=device), torch.tensor([0, value], device=device)
        try:
            with checked_indices(table):
                LOOKUPS[lookup](table, index)
        except (IndexError, RuntimeError):
            return False
        return True

    on_cpu, on_gpu = ([takes(value, d) for value in range(-4, 4)] for d in ("cpu", "cuda"))
    assert on_gpu == on_cpu
    assert on_cpu[-2:] == [True, False]


def grouped(x, y=None):
    with pyro.plate("groups", 3):
        means = pyro.sample("means", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Categorical(logits=means[x.long()]), obs=y)


@on_any_gpu
def test_an_unknown_token_group_or_label_never_reaches_the_gpu(quick_fit):
    x, y = np.arange(12) % 3, np.arange(12) % 2
    net = nn.Sequential(nn.Embedding(3, 2), nn.Flatten())
    options = {"guide": "dropout+curvature", "drop_rate": 0.1, "likelihood": "categorical"}
    network = quick_fit(x[:, None], y, net=net, steps=2, **options)
    model = mcd.fit(x, y, model=grouped, guide="mean-field", steps=2, device="cuda")
    for posterior, rows in ((network, x[:, None]), (model, x)):
        with pytest.raises(ValueError, match="outside"):
            posterior.predict(rows + 1, 4).mean  # noqa: B018
        with pytest.raises(ValueError, match="outside"):
            posterior.sample_functions(2)(torch.tensor(rows + 1))
        with pytest.raises(ValueError, match="y"):
            posterior.predict(rows, 4).log_prob(y + 1)


@on_gpus
@pytest.mark.slow
@pytest.mark.parametrize("compile", [False, True])
def test_one_unknown_token_among_many_training_rows_never_reaches_the_gpu(quick_fit, compile):
    x = np.random.default_rng(0).integers(3, size=(5000, 1))
    x[4321] = 3
    net = nn.Sequential(nn.Embedding(3, 1), nn.Flatten())
    with pytest.raises(ValueError, match="outside"):
        quick_fit(x, x[:, 0] + 0.5, net=net, steps=4, batch_size=2000, compile=compile)


@on_gpus
@pytest.mark.slow
def test_workers_share_out_the_cards_and_return_their_fits_on_the_cpu(line, fixed, monkeypatch):
    used, predict = [], mcd.Posterior.predict

    def noting(self, *args):
        used.append(str(self.model.device))
        return predict(self, *args)

    x, y = line(30)
    guides = ["dropout+curvature", "mean-field"]
    with monkeypatch.context() as patch:
        # The jobs take turns in this thread, to which the stand-in belongs.
        patch.setattr(experiment, "effective_n_jobs", lambda n_jobs: 2)
        patch.setattr(mcd.Posterior, "predict", noting)
        shared = mcd.compare(x, y, guides, splits=2, draws=4, **fixed)
    assert set(used) == {"cuda:0", "cuda:1"}
    alone = mcd.compare(x, y, guides, splits=2, draws=4, **fixed)
    for guide in guides:
        returned, kept = (each.posteriors[guide][0] for each in (shared, alone))
        assert (returned.model.device.type, kept.model.device.type) == ("cpu", "cuda")
        np.testing.assert_allclose(returned.predict(x, 4).std, kept.predict(x, 4).std, 1e-4)


@pytest.mark.parametrize("cause", ["CUDA", "autograd"])
def test_a_fork_that_torch_cannot_bear_is_named(quick_fit, line, monkeypatch, cause):
    class Broken(nn.Linear):
        def forward(self, x):
            raise RuntimeError(errors[cause])

    errors = {
        "CUDA": "CUDA error: initialization error",
        "autograd": "Unable to handle autograd's threading in combination with fork-based "
        "multiprocessing.",
    }
    x, y = line(10)
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: cause == "CUDA")
    with pytest.raises(RuntimeError, match=r"was forked.*spawn"):
        quick_fit(x, y, net=Broken(3, 1))
    with pytest.raises(ValueError, match="rows"):
        quick_fit(x, y[1:])


def test_a_loaders_batches_share_one_drawing_of_the_weights(quick_fit, line, monkeypatch):
    x, y = line()
    posterior, sampler, calls = quick_fit(x, y), AutoFamily.sampler, []

    def counting(*args):
        return lambda group: calls.append(group) or sampler(*args)(group)

    monkeypatch.setattr(member, "WEIGHT_BUDGET", 5 * posterior.model.weight_count)
    expected = posterior.predict(x, 10).std
    monkeypatch.setattr(AutoFamily, "sampler", counting)
    found = posterior.predict(DataLoader(TensorDataset(torch.tensor(x)), 7), 10).std
    assert calls == [range(5), range(5, 10)]
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


class LikeCudnn(nn.RNN):
    def forward(self, x):
        out = super().forward(x[..., None])[0][:, -1]
        if out.requires_grad and not self.training and torch.backends.cudnn.enabled:
            out.register_hook(lambda _: pytest.fail("no backward pass in evaluation mode"))
        return out


@pytest.mark.filterwarnings("ignore::pyro_mcd.Notice")
@pytest.mark.parametrize(
    "options",
    [
        {"guide": "laplace", "steps": 2},
        {"guide": "nuts", "samples": 4, "chains": 2, "tree_depth": 1},
        {"guide": "mclmc", "samples": 4, "chains": 2, "thinning": 1},
    ],
)
def test_gradients_of_a_recurrent_layer_avoid_cudnn(line, monkeypatch, request, options):
    monkeypatch.setitem(NetworkPotential.START, "steps", 2)
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # After this, `cudnn.flags` raises.
    request.addfinalizer(lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "tf32"))
    x, y = line(20)
    posterior = mcd.fit(x, y, net=LikeCudnn(1, 1, batch_first=True), lengthscale=1.0, **options)
    assert posterior.predict(x, 4).epistemic_std.min() > 0
    assert torch.backends.cudnn.enabled


@pytest.mark.filterwarnings("ignore:NUTS has not converged")
def test_nuts_goes_on_if_the_compiler_fails(line, monkeypatch):
    monkeypatch.setitem(NetworkPotential.START, "steps", 2)
    monkeypatch.setattr(compiler, "has_compiler", lambda: True)
    monkeypatch.setattr(compiler, "_compile", mock.Mock(side_effect=RuntimeError("no Python.h")))
    options = {"guide": "nuts", "hidden": (2,), "samples": 4, "chains": 2, "tree_depth": 1}
    with pytest.warns(mcd.Notice, match="runs traced: RuntimeError: no Python.h"):
        posterior = mcd.fit(*line(20), compile=True, **options)
    assert posterior.guide.values.isfinite().all()


@pytest.mark.parametrize(("platform", "needed"), [("win32", "cl on the PATH"), ("linux", "clang")])
@pytest.mark.slow
def test_the_notice_names_the_compiler_that_inductor_wants(monkeypatch, platform, needed):
    monkeypatch.setattr(
        "torch._inductor.cpp_builder.get_cpp_compiler", mock.Mock(side_effect=OSError)
    )
    monkeypatch.setattr(compiler, "sys", mock.Mock(platform=platform))
    with pytest.warns(mcd.Notice, match=needed):
        assert not compiler.has_compiler.__wrapped__()


@pytest.mark.slow
def test_inductor_finds_a_compiler_that_is_named_with_flags(monkeypatch):
    monkeypatch.setenv("CXX", "c++ -O2")
    with import_module("torch._inductor.config").patch({"cpp.cxx": (None, "c++ -O2")}):
        assert compiler.has_compiler.__wrapped__()
