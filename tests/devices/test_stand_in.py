"""The stand-in catches planted faults, and lets through what CUDA does."""

import copy
import pickle

import numpy as np
import pytest
import torch
from cuda_stand_in import DeviceFault, cuda_stand_in
from torch import nn
from torch.nn import functional

FAULTS = {
    "mixed devices": lambda gpu, cpu: gpu + cpu,
    "two cards": lambda gpu, cpu: gpu * gpu.to("cuda:1"),
    "a layer left behind": lambda gpu, cpu: nn.Linear(3, 1)(gpu),
    "a constant with no device": lambda gpu, cpu: gpu.exp()[1:] - torch.zeros(2),
    "a joined number": lambda gpu, cpu: torch.stack([gpu[0], cpu[0]]),
    "a sum kept on the CPU": lambda gpu, cpu: cpu[0].add_(gpu[0]),
    "a gradient": lambda gpu, cpu: torch.func.grad(lambda t: t.square().sum())(gpu) + cpu,
    "within vmap": lambda gpu, cpu: torch.vmap(torch.mul)(gpu, cpu),
    "a copy": lambda gpu, cpu: copy.deepcopy(gpu) + cpu,
    "a pickle": lambda gpu, cpu: pickle.loads(pickle.dumps(gpu)) + cpu,
    "numpy": lambda gpu, cpu: gpu.numpy(),
    "asarray": lambda gpu, cpu: np.asarray(gpu),
    "a GPU's index into the CPU": lambda gpu, cpu: cpu[gpu.argsort()],
    "the CPU's generator": lambda gpu, cpu: gpu.normal_(generator=torch.Generator()),
    "a GPU's generator": lambda gpu, cpu: torch.rand(2, generator=torch.Generator("cuda")),
    "an index out of range": lambda gpu, cpu: gpu[torch.tensor([3])],
    "an unknown token": lambda gpu, cpu: functional.embedding(gpu.long(), gpu[None]),
    "an unknown label": lambda gpu, cpu: functional.one_hot(gpu.long(), 1),
    "a product of integers": lambda gpu, cpu: gpu.long() @ gpu.long(),
    "pinning": lambda gpu, cpu: gpu.pin_memory(),
}
WAITS = {
    "a value": lambda gpu, cpu: gpu.sum().item(),
    "a branch": lambda gpu, cpu: 1 if gpu[0] else 0,
    "a constant": lambda gpu, cpu: torch.tensor([1.0], device="cuda"),
    "a copy": lambda gpu, cpu: cpu.cuda(),
}


@pytest.fixture
def pair():
    with cuda_stand_in():
        yield torch.ones(3, device="cuda"), torch.ones(3)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(pair, fault):
    with pytest.raises(DeviceFault):
        FAULTS[fault](*pair)


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_is_a_fault_only_where_it_is_forbidden(pair, wait):
    WAITS[wait](*pair)
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(DeviceFault, match="waits"):
        WAITS[wait](*pair)


def test_what_cuda_allows_ends_up_where_cuda_puts_it(pair):
    gpu, cpu = pair
    layer = nn.Linear(3, 1).cuda()
    layer(gpu).backward()
    with torch.device("cuda"):
        made = torch.zeros(2)
    there = gpu * cpu[0], gpu[cpu.long()], cpu.to(gpu), gpu.new_ones(1), layer.weight.grad, made
    assert {tensor.device for tensor in there} == {torch.device("cuda:0")}
    assert all(tensor.is_cpu for tensor in (cpu, gpu.cpu(), cpu.copy_(gpu), torch.ones_like(cpu)))
    with torch.cuda.device(1):
        assert cpu.to("cuda").device.index == 1


def test_each_device_has_a_generator_of_its_own(pair):
    torch.manual_seed(0)
    on_gpu, on_cpu = torch.rand(3, device="cuda").cpu(), torch.rand(3)
    torch.manual_seed(0)
    assert torch.equal(torch.rand(3), on_cpu)
    assert torch.equal(torch.rand(3, device="cuda").cpu(), on_gpu)
    assert not torch.equal(on_gpu, on_cpu)


def test_it_leaves_torch_as_it_was():
    before = torch.cuda.is_available(), torch.Generator
    with cuda_stand_in():
        assert torch.cuda.device_count() == 2
    assert (torch.cuda.is_available(), torch.Generator) == before
