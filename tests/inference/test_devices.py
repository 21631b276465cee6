"""What a GPU needs, as far as it can be seen without one: on the meta device, and with mocks."""

import gc
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pyro
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset

import pyro_mcd as mcd
from pyro_mcd._utils import devices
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


class HostCopies(TorchFunctionMode):
    """These copy their data from the host, which makes a GPU's stream wait."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        copies = func in (torch.tensor, torch.as_tensor) and not torch.is_tensor(args[0])
        assert not copies, f"{func.__name__}({args[0]})"
        assert func is not torch.Tensor.new_tensor
        return func(*args, **(kwargs or {}))


class OnlyMeta(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [t for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)]
        # Under `vmap` a Python number becomes a tensor with no axes, which a GPU takes by value.
        assert all(tensor.is_meta or not tensor.dim() for tensor in tensors), func
        return func(*args, **(kwargs or {}))


@pytest.mark.slow
@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("guide", TRAINED)
def test_a_step_has_no_cpu_constant_and_reads_no_value(guide, likelihood):
    kind, count = as_likelihood(likelihood).kind, 1 + (len(guide) + len(likelihood)) % 2
    x = torch.zeros(8, 3, device="meta")
    y = x[:, 0].long() if kind == "class" else x[:, :1]
    net = MLP([3, 4, 2 if kind == "class" else as_likelihood(likelihood).width(1)], "silu", True)
    models = [mcd.BNN(net, 1.0, likelihood, data_size=8).to("meta") for _ in range(count)]
    fits = [Replica(model, guide_class(guide)(model), x, y, 0) for model in models]
    with pyro.validation_enabled(False):
        trainer = Trainer(fits, [Schedule(2, 4)] * count, Run(compile=False))
        (results, inputs), taken = next(trainer.trials(1)), []
        with HostCopies(), OnlyMeta():
            trainer.step.take(results, inputs, trainer.state, taken.append)
    assert taken == [1]


@pytest.fixture
def cuda(monkeypatch):
    """Streams and graph capture as in torch's source, down to the exit that a failure skips."""
    fake = SimpleNamespace(current="default", captured_on=None, fails=False)

    @contextmanager
    def stream(side):
        before, fake.current = fake.current, side
        try:
            yield
        finally:
            fake.current = before

    @contextmanager
    def graph(_, stream="that of the first device"):
        before, fake.current, fake.captured_on = fake.current, stream, stream
        yield
        if fake.fails:
            raise RuntimeError("operation not permitted when stream is capturing")
        fake.current = before

    fake.side = mock.Mock()
    parts = {"stream": stream, "graph": graph, "Stream": lambda: fake.side, "device": nullcontext}
    for name, part in (parts | {"CUDAGraph": mock.Mock, "current_stream": mock.Mock}).items():
        monkeypatch.setattr(torch.cuda, name, part)
    return fake


def test_a_graph_is_captured_on_its_own_stream_and_keeps_its_step(cuda):
    step = nn.Identity()
    alive, replay = weakref.ref(step), cuda_graph.Launch(step, [], [torch.zeros(1)])
    del step
    gc.collect()
    assert (cuda.captured_on, cuda.current) == (cuda.side, "default")
    assert alive() is not None
    assert replay() == 0


def test_a_failed_capture_leaves_the_stream_as_it_was(cuda):
    cuda.fails = True
    with pytest.raises(RuntimeError, match="capturing"):
        cuda_graph.Launch(nn.Identity(), [], [torch.zeros(1)])
    assert cuda.current == "default"


def test_a_process_takes_its_own_gpu_or_says_that_there_is_none(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", chosen := mock.Mock())
    monkeypatch.setattr(shard, "distributed", mock.Mock())  # The user has started the group.
    monkeypatch.setenv("LOCAL_RANK", "1")
    shard.Shard.join(devices.resolve_device("auto", distributed=True))
    chosen.assert_called_once_with(torch.device("cuda:1"))
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(ValueError, match="LOCAL_RANK is 2, but this machine has 2 GPU"):
        devices.resolve_device("auto", distributed=True)
    with pytest.raises(ValueError, match="device is 'cuda:5', but"):
        devices.resolve_device("cuda:5")


def test_from_svi_seeds_a_gpu_that_no_argument_shows(monkeypatch):
    def model():
        pyro.sample("z", pyro.distributions.Normal(0.0, 1.0))

    fakes = {"is_initialized": lambda: True, "device_count": lambda: 2, "device": nullcontext}
    fakes["manual_seed"] = mock.Mock()
    monkeypatch.setattr(torch.random, "fork_rng", forked := mock.MagicMock())
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    mcd.from_svi(model, model, draws=2, seed=5)
    forked.assert_called_once_with(devices=[torch.device("cuda:0"), torch.device("cuda:1")])
    assert fakes["manual_seed"].call_args_list == [mock.call(5)] * 2


def test_encoded_rows_go_where_the_network_is(quick_fit, line):
    posterior = quick_fit(*line(), guide="dropout")
    for part in posterior.members[0]:
        part.to("meta")
    assert posterior.encode(line()[0]).is_meta


def test_only_a_large_network_draws_on_its_gpu(monkeypatch):
    monkeypatch.setattr(torch, "Generator", made := mock.Mock())
    for weights in (20_000, 20_001):
        devices.generator_for(weights, torch.device("cuda:1"), 0)
    assert made.call_args_list == [mock.call("cpu"), mock.call(torch.device("cuda:1"))]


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
def test_gradients_of_a_recurrent_layer_avoid_cudnn(line, monkeypatch, options):
    monkeypatch.setitem(NetworkPotential.START, "steps", 2)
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
