"""Running a copy of the user's network on a few rows, to learn all that fitting needs to know."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from pyro_mcd._utils.global_state import generator_state, seeded
from pyro_mcd._utils.notices import notify
from pyro_mcd.guides.uses import CONVOLUTIONS, UseRecorder, WeightUse
from pyro_mcd.likelihoods.base import Likelihood
from pyro_mcd.models.batch import (
    Batch,
    count_examples,
    describe,
    each,
    floats_as,
    parts,
    take,
    to_device,
)
from pyro_mcd.models.frozen import ReadAs, buffers_changed_by, spare_of
from pyro_mcd.models.layers import dropping, evaluating, shake
from pyro_mcd.models.roles import check_usable
from pyro_mcd.models.running import DropoutOff, NoTensorError, run_network

MOST_ROWS, FEWEST_ROWS, MOST_MULTIPLICATIONS = 64, 4, 1e9
# What code raises on inputs that it was not written for.
REFUSALS = RuntimeError, ValueError, TypeError, AssertionError, AttributeError, LookupError
# Changing the weights by this share moves the outputs further than float32's rounding does.
ROUNDING = 1e-5
# Weights are shrunk by this and not set to zero, because a network may divide by one.
SHRUNK = 1e-12
# Another number of rows may run on other kernels, which differ by up to this share of the spread.
OTHER_KERNELS = 0.05
# Inputs beyond this size saturate the activations of an untrained network.
LARGE = 10
TRIALS = 5

_RESHAPES = "View", "Squeeze", "Unsqueeze", "Reshape"
_LINKS = "Sigmoid", "Softmax"
_BOUNDED = *_LINKS, "Softplus", "Relu", "Tanh", "Exp"


class MisfitError(ValueError):
    """The user's network or model has raised an error on these rows."""


@dataclass(frozen=True, eq=False)
class Probe:
    """What a network does. There is one only if each row's output depends on that row alone.

    Attributes:
        outputs: those of the first rows, on the CPU.
        bare_outputs: the same with no weights, which is what the network adds by itself.
        widths: how many numbers each matrix gives for one row, in the order of use.
        multiplications: how many one row takes.
    """

    outputs: Tensor
    bare_outputs: Tensor
    widths: dict[str, int]
    multiplications: float
    starts_with_convolution: bool
    last_operation: str

    @classmethod
    @torch.inference_mode(False)
    def of(cls, net: nn.Module, x: Batch, device: Any = None, *, trains: bool = False) -> Self:
        """Refuses a network that cannot predict these rows or, if it `trains`, train on them."""
        check_usable(net)
        with spare_of(net) as spare:
            return cls._of_spare(spare.to(device), x, trains)

    @classmethod
    def _of_spare(cls, spare: nn.Module, x: Batch, trains: bool) -> Self:
        two = take(x, slice(2))
        shaken = [p for p in spare.parameters() if p.requires_grad or _is_blank(p)]
        weights = [p.requires_grad_() for p in spare.parameters() if p.is_floating_point()]
        try:
            output, reads = _watched(spare, two, with_graph=True)
            uses = [use for own in reads.values() for use in own]
            cost = sum(map(_multiplications, uses)) / len(output)
            x = take(x, slice(max(FEWEST_ROWS, int(MOST_MULTIPLICATIONS / (1 + cost)))))
            outputs = try_out(spare, x)
        except (RuntimeError, AssertionError, IndexError) as error:
            raise MisfitError(
                f"the network cannot take x as {describe(x)}; check its input width and type: "
                f"{error}"
            ) from error
        if trains:
            _check_training_mode(spare, two, output)
        _check_rows_are_apart(spare, x)
        for weight in shaken:
            weight.data = weight.data.clone()  # A frozen one is the user's own memory.
        shake(shaken)  # A layer that starts at zero would hide what comes before it.
        _check_rows_are_apart(spare, x)
        if any(map(_is_large, parts(x))):
            smaller = each(lambda t: t / t.abs().max() if _is_large(t) else t, x)
            _check_rows_are_apart(spare, smaller)
        bare = torch.zeros_like(outputs)
        with suppress(*REFUSALS), ReadAs(weights, lambda weight: SHRUNK * weight):
            bare = try_out(spare, x)
        convolves = bool(uses) and uses[0].function in CONVOLUTIONS
        widths = _widths(reads, len(output))
        return cls(outputs.cpu(), bare.cpu(), widths, cost, convolves, _last_operation(output))

    def check_suits(self, likelihood: Likelihood, width: int, is_dense: bool) -> None:
        """Refuse outputs that this likelihood cannot read, and report ones that are bounded."""
        shape, last, name = self.outputs.shape, self.last_operation, type(likelihood).__name__
        if not is_dense and len(shape) > 2:
            raise ValueError(
                f"the network gives rows of shape {tuple(shape[1:])}, but y is not dense"
            )
        if not is_dense and shape[-1] != width:
            one_logit = likelihood.kind == "class" and shape[-1] == 1
            raise ValueError(
                f"the network has {shape[-1]} output(s), but a {name} likelihood needs {width} "
                "for this y." + " For one logit, pass likelihood='bernoulli'." * one_logit
            )
        if last in _LINKS and likelihood.kind in ("class", "binary"):
            raise ValueError(f"the network ends in a {last}, but must return logits: remove it")
        if last in _BOUNDED:
            notify(
                f"The network ends in a {last}, which bounds its outputs. The {name} likelihood "
                "reads them as standardised targets, logits or log rates, so you probably want it "
                "removed."
            )


def try_out(net: nn.Module, x: Batch, *, with_graph: bool = False) -> Tensor:
    """The outputs that it predicts, always from the same random numbers."""
    return _run(net, x, with_graph=with_graph)[0]


def output_shape(net: nn.Module, x: Batch) -> tuple[int, ...]:
    """For two rows; (0, 0) if the network refuses them, which its `Probe` goes on to explain."""
    with suppress(*REFUSALS), spare_of(net) as spare:
        return tuple(try_out(spare, take(x, slice(2))).shape)
    return 0, 0


def widths_of(net: nn.Module, x: Batch) -> dict[str, int]:
    """As in `Probe`, for rows of another size."""
    return _widths(_watched(net, x)[1], count_examples(x))


@torch.inference_mode(False)
def in_training(net: nn.Module, x: Batch) -> tuple[list[str], list[str]]:
    """The buffers that a call in training mode changes, and the parameters that it reads."""

    def run() -> None:
        with suppress(*REFUSALS), recorder:
            _run(spare, x, trains=True)

    with spare_of(net) as spare:
        recorder = UseRecorder()
        for name, parameter in spare.named_parameters():
            recorder.watch(name, parameter)
        return buffers_changed_by(run, spare), [n for n, uses in recorder.uses.items() if uses]


def _run(
    net: nn.Module, x: Batch, seed: int = 0, *, with_graph: bool = False, trains: bool = False
) -> tuple[Tensor, Tensor]:
    """Also gives the generators' state, which shows how many random numbers it has drawn."""
    like = next((p for p in net.parameters() if p.dtype.is_floating_point), torch.empty(0))
    x, mode = to_device(floats_as(x, like.dtype), like.device), dropping if trains else evaluating
    with torch.set_grad_enabled(with_graph), seeded(seed, like.device), evaluating(net), mode(net):
        with DropoutOff():
            output = run_network(net, x)
        return output, generator_state(like.device)


def _check_training_mode(spare: nn.Module, x: Batch, predicted: Tensor) -> None:
    expected = f"rows of shape {tuple(predicted.shape[1:])}"
    try:
        found = f"rows of shape {tuple(_run(spare, x, trains=True)[0].shape[1:])}"
    except NoTensorError:
        found = "something other than one tensor"
    except REFUSALS:  # Training raises it again if it is not due to these few rows.
        return
    if found != expected:
        raise ValueError(
            f"the network gives {found} in training mode, but {expected} in evaluation mode. "
            "It is trained in the first and predicts in the second, so make both return the same "
            "logits or means. For an auxiliary output, wrap it in a module whose forward returns "
            "`output[0] if self.training else output`."
        )


def _check_rows_are_apart(spare: nn.Module, x: Batch) -> None:
    """A leak shows in every trial, while random numbers that fall out of step seldom do."""
    spare_rows = max(0, count_examples(x) - FEWEST_ROWS)
    trials = (take(x, slice(min(first, spare_rows), None)) for first in range(TRIALS))
    if all(_leaks(spare, some, seed) for seed, some in enumerate(trials)):
        raise ValueError(
            "the network's output for a row changes with the rows beside it, or with its place "
            "among them, so a prediction would too. Rows lie along the first axis of x. Give "
            "recurrent and attention layers batch_first=True, take no mean, softmax or position "
            "along that axis, and let batch normalisation track its running statistics."
        )


def _leaks(spare: nn.Module, x: Batch, seed: int) -> bool:
    """Whether rows change by more than rounding explains when other rows are taken with them.

    Rows stay in their order, which a network that packs its sequences may need.
    """
    rows = torch.arange(count := count_examples(x))
    matrices = [p for p in spare.parameters() if p.is_floating_point() and p.dim() > 1]
    with suppress(*REFUSALS):
        outputs, drawn = _run(spare, x, seed)
        with ReadAs(matrices, lambda matrix: (1 + ROUNDING) * matrix):
            nudged = _run(spare, x, seed)[0]
        rounding = 10 * _typical(nudged - outputs) + ROUNDING * _typical(outputs)
        noise = 10 * _typical(_run(spare, x, seed + 1)[0] - outputs)
        kernels = OTHER_KERNELS * _typical(outputs - outputs.nanmean(0))
        # Every other row gives way to a copy of its neighbour, and then the last few stand alone.
        for picks, compared, slack in [
            (rows // 2 * 2, slice(0, None, 2), 0),
            ((rows // 2 * 2 + 1).clamp_max(count - 1), slice(1, None, 2), 0),
            (torch.cat([rows[3 * count // 4 :], rows[-1:]]), slice(None), kernels + noise),
        ]:
            with suppress(*REFUSALS):
                found, draws = _run(spare, take(x, picks), seed)
                change = _typical((found - outputs[picks])[compared])
                # Only a CPU's generator shows whether each row has got the same random numbers.
                is_in_step = found.is_cpu and torch.equal(draws, drawn)
                if change > rounding + slack + (0 if is_in_step else noise):
                    return True
    return False


def _typical(values: Tensor) -> float:
    """The size that a quarter of the rows reach. Rounding may tip a few over a threshold."""
    by_row = values.double().nan_to_num(0, 0, 0).abs().flatten(1).amax(1)
    return float(by_row.quantile(0.75))


def _is_blank(weight: Tensor) -> bool:
    return weight.is_floating_point() and not weight.any()


def _is_large(part: Tensor) -> bool:
    return part.is_floating_point() and bool((part.abs() > LARGE).any())


def _watched(
    net: nn.Module, x: Batch, *, with_graph: bool = False
) -> tuple[Tensor, dict[str, list[WeightUse]]]:
    """The outputs, and the calls in which each matrix has given numbers."""
    with UseRecorder() as recorder:
        for name, parameter in net.named_parameters():
            if parameter.dim() > 1:
                recorder.watch(name, parameter)
        output = try_out(net, x, with_graph=with_graph)
    reads = {name: [u for u in uses if _output_size(u)] for name, uses in recorder.uses.items()}
    return output, {name: uses for name, uses in reads.items() if uses}


def _widths(reads: dict[str, list[WeightUse]], rows: int) -> dict[str, int]:
    return {name: max(map(_output_size, uses)) // rows for name, uses in reads.items()}


def _output_size(use: WeightUse) -> int:
    output = use.output[0] if isinstance(use.output, tuple) else use.output
    return output.numel() if isinstance(output, Tensor) else 0


def _multiplications(use: WeightUse) -> int:
    if use.position == 0 or use.function.startswith("embedding"):
        return _output_size(use)
    if use.function in CONVOLUTIONS:
        transposed = "transpose" in use.function
        size = math.prod(use.input_shape) if transposed else _output_size(use)
        return size * math.prod(use.shape[1:])
    return math.prod(use.input_shape[:-1]) * math.prod(use.shape)


def _last_operation(output: Tensor) -> str:
    node: Any = output.grad_fn
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return "" if node is None else node.name().partition("Backward")[0]
