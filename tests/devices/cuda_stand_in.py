"""Two imaginary GPUs, which hold code to CUDA's rules about devices on a CPU.

A tensor is on a card if its storage is marked so. Every call of torch passes through `_Rules`,
which checks the marks, runs the call on the CPU, and marks the results. docs/gpus.md says what
this cannot see.
"""

import copyreg
import functools
import re
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily, wrap_torch_function
from torch.utils import _device

from pyro_mcd.inference.engine import compiler

CARDS = 2
# What a call may do, by its name.
TAKES_ANY_DEVICES = re.compile(
    r"(_foreach_)?copy_|\w+_as|new_\w+|grad|backward|broadcast_tensors|__set__|__deepcopy__"
    r"|tensor|as_tensor|_has_compatible_shallow_copy_type|result_type|_pack_padded_sequence"
)
INDEXES = re.compile(r"__[gs]etitem__|index_put_?")
DRAWS = re.compile(
    r"rand\w*|(normal|uniform|bernoulli|exponential|cauchy|log_normal)_?|\w*dropout\w*|poisson"
    r"|(multi|bi)nomial|_standard_gamma|_sample_dirichlet|traced_step"
)
WAITS = re.compile(r"item|tolist|__(bool|int|float|index)__|nonzero|unique|equal|linalg_cholesky")
OUT_OF_RANGE = re.compile(r"out of (bounds|range in self)|Class values|index out of|valid range")


class DeviceFault(BaseException):
    """What CUDA would not allow. No fallback in the code under test can catch it."""


def _storage(tensor):
    tensor = torch.func.debug_unwrap(tensor)
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _card(tensor):
    """Its number, or None for the CPU."""
    return getattr(_storage(tensor), "card", None)


def _has_axes(tensor):
    return torch.func.debug_unwrap(tensor).dim() > 0


def _tensors(value):
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for part in parts for tensor in _tensors(part)]
    return [value] if isinstance(value, Tensor) else []


def _require(holds, fault):
    if not holds:
        raise DeviceFault(fault)


class _Rules(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.current, self.stream, self.may_wait, self.recording = 0, mock.Mock(), True, None
        self.generators = [_Generator(f"cuda:{card}") for card in range(CARDS)]

    def card_named(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            return None
        return self.current if device.index is None else device.index

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *args, **kwargs)
        if name == "pin_memory":
            _require(_card(args[0]) is None, "only a CPU tensor can be pinned")
            return args[0]
        if name == "_parse_to":
            return func(*args, **kwargs)
        if _device.CURRENT_DEVICE and func in _device._device_constructors():
            kwargs["device"] = kwargs.get("device") or _device.CURRENT_DEVICE
        inputs = _tensors((args, kwargs))
        card = self._card_of_result(name, inputs, args, kwargs)
        if (generator := kwargs.get("generator")) is not None:
            on_cpu = generator.device.type == "cpu"
            _require(on_cpu == (card is None), f"{name} got a generator of another device")
        if card is None and not any(_card(tensor) is not None for tensor in inputs):
            return func(*args, **kwargs)
        self._check(name, inputs, args, kwargs)
        if self.recording is not None:
            return self.recording.add(func, args, kwargs, card)
        return self.run(func, args, kwargs, card)

    def _attribute(self, getter, tensor):
        name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
        if name not in ("device", "is_cuda", "is_cpu", "grad") or (card := _card(tensor)) is None:
            return value
        if name == "grad":
            return value if value is None else _marked(value, card)
        return torch.device("cuda", card) if name == "device" else name == "is_cuda"

    def _move(self, name, tensor, *args, **kwargs):
        source = target = _card(tensor)
        if args and isinstance(args[0], Tensor):
            target = _card(args[0])
        elif name != "to":
            named = args[0] if args else kwargs.pop("device", None)
            target, args = self.card_named(name if named is None else named), ()
        elif args and not isinstance(args[0], torch.dtype | None):
            target = self.card_named(args[0])
            args = (args[0] if target is None else "cpu", *args[1:])
        elif kwargs.get("device") is not None:
            target = self._card_of_result(name, [], args, kwargs)
        moved = tensor.to(*args, **kwargs)
        if target != source:
            _require(self.may_wait or kwargs.get("non_blocking"), "a copy waits for the GPU")
            moved = moved.clone()
        return _marked(moved, target)

    def _card_of_result(self, name, inputs, args, kwargs):
        """A card that the call names is replaced by the CPU in `kwargs`."""
        if kwargs.get("device") is not None:
            if (card := self.card_named(kwargs["device"])) is not None:
                kwargs["device"] = "cpu"
            return card
        if name in ("tensor", "as_tensor") and args and not isinstance(args[0], Tensor):
            return None
        if INDEXES.fullmatch(name) or re.fullmatch(r"new_\w+|\w+_(as|like)", name):
            return _card(inputs[0])
        return next((card for card in map(_card, inputs) if card is not None), None)

    def _check(self, name, inputs, args, kwargs):
        if name in ("numpy", "__array__"):
            _require(kwargs.get("force"), "NumPy cannot read a GPU's tensor")
        if not self.may_wait:
            from_host = name.endswith("tensor") and not isinstance(args[-1], Tensor)
            _require(not (from_host or WAITS.fullmatch(name)), f"{name} waits for the GPU")
        if INDEXES.fullmatch(name):  # A GPU's tensor takes a CPU's indices, and copies a slice.
            indices = [index for index in _tensors(args[1]) if _has_axes(index)]
            inputs = [args[0], *(index for index in indices if _card(index) is not None)]
            inputs += _tensors(args[2:]) if indices else []
        elif TAKES_ANY_DEVICES.fullmatch(name):
            return
        # A CPU's tensor with no axes serves as a number, unless it is written to or joined.
        is_strict = name in ("cat", "stack")
        writes = re.fullmatch(r"\w*[^_]_|__i(add|sub|mul|truediv|or|and)__", name)
        cards = {
            _card(tensor)
            for place, tensor in enumerate(inputs)
            if _has_axes(tensor)
            or _card(tensor) is not None
            or is_strict
            or (writes and place == 0)
        }
        _require(len(cards) < 2, f"{name} got tensors on different devices")
        if re.fullmatch(r"(__)?matmul(__)?|b?mm|mv|einsum", name):
            _require(inputs[0].is_floating_point(), "CUDA multiplies no matrices of integers")

    def run(self, func, args, kwargs, card):
        name, inputs = func.__name__, _tensors((args, kwargs))
        draws = card is not None and DRAWS.fullmatch(name) and kwargs.get("generator") is None
        if draws and self.recording is None:
            _require(not self.generators[card].in_capture, "the generator is still in a capture")
        try:
            with _drawing_from(self.generators[card]) if draws else nullcontext():
                result = func(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            is_a_kernels = len(inputs) > 1 or name == "one_hot"
            _require(not (is_a_kernels and OUT_OF_RANGE.search(str(error))), f"assertion: {error}")
            raise
        if name == "grad":
            pairs = zip(result, _tensors(args[1]), strict=True)
            return tuple(g if g is None else _marked(g, _card(leaf)) for g, leaf in pairs)
        if name == "as_tensor" and _card(result) != card:
            result = result.clone()
        for tensor in _tensors(result):
            if not any(_storage(tensor) is _storage(each) for each in inputs):
                _marked(tensor, card)
        return result


def _marked(tensor, card):
    _storage(tensor).card = card
    return tensor


def _pickled(tensor):
    """It comes back on its card."""
    card = _card(tensor)
    with torch._C.DisableTorchFunction():
        return _unpickled, (*tensor.__reduce_ex__(4), card)


def _unpickled(rebuild, arguments, card):
    with torch._C.DisableTorchFunction():
        return _marked(rebuild(*arguments), card)


@contextmanager
def _drawing_from(generator):
    before = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(before)


_CpuGenerator = torch.Generator


class _Generator(_CpuGenerator):
    """On a card it gives other numbers than the CPU's does for the same seed."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls) if "cuda" in str(device) else _CpuGenerator()

    def __init__(self, device):
        self._device, self.in_capture = torch.device(device), False

    @property
    def device(self):
        return self._device

    def manual_seed(self, seed):
        return super().manual_seed(seed ^ 0xC0DA)

    def clone_state(self):
        return self.get_state()

    def graphsafe_set_state(self, state):
        self.set_state(state)
        self.in_capture = False


class _Graph:
    """A capture changes no memory, and a replay repeats its calls on the memory that they had."""

    def __init__(self, rules):
        self._rules, self._calls = rules, []

    @contextmanager
    def capturing(self, stream):
        """As in torch 2.11, a failure leaves the stream and the generator as they are within."""
        rules, before = self._rules, self._rules.stream
        rules.recording, rules.may_wait, rules.stream = self, False, stream
        rules.generators[rules.current].in_capture = True
        try:
            yield
        finally:
            rules.recording, rules.may_wait = None, True
        rules.stream, rules.generators[rules.current].in_capture = before, False

    def add(self, func, args, kwargs, card):
        copies = [each.clone() if isinstance(each, Tensor) else each for each in args]
        result = self._rules.run(func, copies, kwargs, card)
        self._calls.append((func, args, kwargs, result))
        return result

    def replay(self):
        for func, args, kwargs, result in self._calls:
            result.copy_(func(*args, **kwargs))


def _trace_as_one_call(trace, step, inputs):
    """The rules apply to the step as it is traced. Its graph has lost the marks."""
    graph = trace(step, inputs)
    forward = graph.forward

    @wrap_torch_function(lambda *tensors: tensors)
    def traced_step(*tensors):
        return forward(*tensors)

    graph.forward = traced_step
    return graph


@contextmanager
def cuda_stand_in():
    """Within this, the thread has two GPUs. Their steps are traced, and inductor is left out."""
    rules = _Rules()

    def generator(device="cuda"):
        return rules.generators[rules.card_named(device)]

    cuda = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: CARDS,
        "current_device": lambda: rules.current,
        "get_device_name": lambda device=None: "the stand-in",
        "set_device": lambda device: setattr(rules, "current", rules.card_named(device)),
        "device": lambda device: mock.patch.object(rules, "current", rules.card_named(device)),
        "default_generators": rules.generators,
        "manual_seed": lambda seed: generator().manual_seed(seed),
        "manual_seed_all": lambda seed: [each.manual_seed(seed) for each in rules.generators],
        "get_rng_state": lambda device="cuda": generator(device).get_state(),
        "set_rng_state": lambda state, device="cuda": generator(device).set_state(state),
        "set_sync_debug_mode": lambda mode: setattr(rules, "may_wait", mode != "error"),
        "is_current_stream_capturing": lambda: rules.recording is not None,
        "is_bf16_supported": lambda: True,
        "CUDAGraph": lambda: _Graph(rules),
        "graph": _Graph.capturing,
        "stream": lambda stream: mock.patch.object(rules, "stream", stream),
        "Stream": mock.Mock,
        "current_stream": lambda: rules.stream,
    }
    with ExitStack() as stack:
        for patch in (
            mock.patch.multiple(torch.cuda, **cuda),
            mock.patch.dict(copyreg.dispatch_table, {Tensor: _pickled}),
            mock.patch.object(torch, "Generator", _Generator),
            # Export copies tensors by the device that they claim, so it is shown the CPU.
            mock.patch.object(torch.export, "export", _pop_mode_temporarily()(torch.export.export)),
            mock.patch.multiple(
                compiler,
                _trace=functools.partial(_trace_as_one_call, compiler._trace),
                compile_graph=lambda graph, inputs: graph.forward,
            ),
            rules,
        ):
            stack.enter_context(patch)
        yield
