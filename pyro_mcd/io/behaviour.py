"""What the user's own code computes, as a few numbers by which a checkpoint knows it again.

Their network, model, prior, likelihood, guide and loss are run at fixed values. Results are kept by
their place and not by their name, so neither a random start nor a renaming changes them.
"""

import platform
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pyro
import torch
from pyro import poutine
from torch import Tensor, nn
from torch.distributions import transform_to
from torch.utils._pytree import tree_leaves

from pyro_mcd._utils.devices import without_cudnn
from pyro_mcd._utils.global_state import all_seeded, generator_state, seeded
from pyro_mcd._utils.notices import collected_notices
from pyro_mcd._utils.plain import Plain, Tensors
from pyro_mcd.data.problem import Problem
from pyro_mcd.guides.sites import Site, is_computed
from pyro_mcd.inference.other_losses import loss_gradients, own_copy
from pyro_mcd.inference.replica import Replica
from pyro_mcd.io.saved_objects import of_object
from pyro_mcd.models.base import Model
from pyro_mcd.models.batch import Batch
from pyro_mcd.models.frozen import buffers_changed_by, checksum, sharing
from pyro_mcd.models.hand_written.checks import explained
from pyro_mcd.models.hand_written.model import constrained
from pyro_mcd.models.layers import fixed_numbers, shake
from pyro_mcd.models.probe import MOST_ROWS
from pyro_mcd.settings.building import build_replica
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning.plan import with_defaults

NUMBERS_KEPT = 16
# Another machine's results may differ as much as a few times this change of every value does.
ROUNDING = 1e-4


class Result(NamedTuple):
    name: str
    numbers: list[float]
    tolerance: float


@dataclass(frozen=True)
class Behaviour:
    """The results of each part, by what a refusal says of it.

    The `random` parts can be compared only between two machines that have the same `generator`.
    """

    parts: dict[str, list[Result]]
    random: set[str]
    generator: str
    # The checksums of the buffers that the user's network brings, and that training leaves alone.
    constants: list[list[int]] = field(default_factory=list)

    @classmethod
    @torch.inference_mode(False)
    def of(cls, settings: Settings, problem: Problem) -> Self:
        device = problem.like.device
        kind = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
        found = cls({}, set(), f"{kind}, torch {torch.__version__}")
        if settings.own_code:
            # cuDNN rounds far more coarsely than a CPU does.
            exactly = without_cudnn()
            with exactly, collected_notices(), poutine.block(), pyro.validation_enabled(False):
                replica = _at_fixed_values(settings, problem)
                with explained("a checkpoint needs your code to run at any values of its weights"):
                    found._add_parts(settings, problem, replica)
        return found

    def saved(self) -> Plain:
        parts = {part: [each.numbers for each in results] for part, results in self.parts.items()}
        return {"parts": parts, "generator": self.generator}

    def difference(self, saved: Plain) -> str | None:
        """The first thing in which it differs, in words."""
        for part, before in saved["parts"].items():
            now = self.parts.get(part, [])
            if part in self.random and saved["generator"] != self.generator:
                continue
            if len(before) != len(now):
                return part
            for old, (name, new, tolerance) in zip(before, now, strict=True):
                if len(old) != len(new) or not np.allclose(old, new, 0, tolerance):
                    return f"{part}, first at {name!r}"
        return None

    def _add_parts(self, settings: Settings, problem: Problem, replica: Replica) -> None:
        model, guide = replica.model.train(), replica.guide
        # A model of the user's has run on all the rows before, and may treat some of them apart.
        count = len(problem.probe.outputs) if problem.probe else MOST_ROWS
        x, y, _ = problem.scaled(problem.data.fixed_rows(problem.size if settings.model else count))
        with seeded(0, model.device):
            sites = model.latent_sites()
        leaves = list(fixed_numbers(site.start for site in sites))
        layers = _first_outputs_of_layers(model)

        def log_joint() -> Tensors:
            layers.clear()
            values = {s.name: _in_support(s, leaf) for s, leaf in zip(sites, leaves, strict=True)}
            trace = poutine.trace(poutine.condition(model, values)).get_trace(x, y)
            trace.compute_log_prob()
            terms = {}
            for name, site in _samples(trace).items():
                terms[name] = site["log_prob"]
                # Far from the targets, a change of the mean hardly shows in their density.
                with suppress(NotImplementedError, AttributeError):
                    terms[f"the mean of {name}"] = torch.as_tensor(site["fn"].mean)
            return layers | terms

        with all_seeded(0, model.device), torch.no_grad():
            # Those are a state that the checkpoint holds, and the others are part of the model.
            moving = buffers_changed_by(log_joint, model)

        def from_fixed_state() -> Tensors:
            _fix([model.get_buffer(name) for name in moving])
            return log_joint()

        if (net := settings.net) is not None:
            self.parts["whose network had other frozen weights or buffers"] = [
                _result(name, _sketch(tensor), None)
                for name, tensor in net.state_dict(keep_vars=True).items()
                if isinstance(tensor, Tensor) and not tensor.requires_grad
                if f"net.{name}" not in moving
            ]
            buffers = net.named_buffers("net")
            self.constants.extend(checksum(b) for name, b in buffers if name not in moving)
        part = "whose model, network, prior or likelihood computed something else"
        for _ in range(2):
            self._add(part, from_fixed_state, [*leaves, *_trained(model)], model.device)
            leaves = [-2 * leaf for leaf in leaves]  # An edit may matter for one sign alone.
        if "guide" in settings.own_code:
            self._add_guide(guide, x, y)
        if settings.loss and "own" in of_object("loss", settings.loss):
            self._add_loss(own_copy(settings.loss, model, guide), replica, x, y)

    def _add_loss(self, loss: Any, replica: Replica, x: Batch, y: Tensor) -> None:
        model, guide = replica.model, replica.guide
        leaves = [*_trained(model), *guide.trained_tensors()]

        @torch.enable_grad()
        def gradient() -> Tensors:
            found = loss_gradients(loss, model, guide, (x, y), leaves, leaves[0].new_ones(()))
            return {f"gradient {place}": each for place, each in enumerate(found)}

        self._add("whose loss computed something else", gradient, leaves, model.device)

    def _add_guide(self, guide: Any, x: Batch, y: Tensor) -> None:
        def draw() -> Tensors:
            sites = _samples(poutine.trace(guide).get_trace(x, y))
            return {name: site["value"] for name, site in sites.items()}

        with seeded(0, y.device):
            draw()  # Pyro's guides make their parameters on first use.
        shake(guide.trained_tensors())
        self._add("whose guide drew something else", draw, guide.trained_tensors(), y.device)

    def _add(
        self, part: str, run: Callable[[], Tensors], inputs: Sequence[Tensor], device: torch.device
    ) -> None:
        """A second run, with slightly other `inputs`, shows how much rounding can matter."""
        runs = []
        for _ in range(2):
            with all_seeded(0, device), torch.no_grad():
                before = generator_state(device)
                runs.append({name: _sketch(value) for name, value in run().items()})
                if not torch.equal(before, generator_state(device)):
                    self.random.add(part)
            for tensor in inputs:
                tensor.data.mul_(1 + ROUNDING)
        results = (_result(name, value, runs[1].get(name)) for name, value in runs[0].items())
        self.parts.setdefault(part, []).extend(results)


def _at_fixed_values(settings: Settings, problem: Problem) -> Replica:
    """An untrained fit in which nothing is left of the start that the user's script gave it."""
    if settings.guide is None or settings.traits.method != "svi":
        settings = replace(
            settings, guide="map", drop_rate=None, chains=None, samples=None, thinning=None
        )
    settings = with_defaults(settings, problem)
    # A guide is built from the model's values, so these come first.
    if settings.net is not None:
        settings = replace(settings, net=_fixed_copy(settings.net))
    elif problem.hand_written is not None:
        problem = replace(problem, hand_written=_fixed_copy(problem.hand_written))
    replica = build_replica(settings, problem, 0)
    _fix(_trained(replica.model))
    return replica


def _first_outputs_of_layers(model: Model) -> Tensors:
    """Filled as it runs. A deep network's last output may show little of its first layers."""
    found: Tensors = {}

    def note(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        if tensors := [each for each in tree_leaves(output) if isinstance(each, Tensor)]:
            found.setdefault(name, tensors[0].clone())

    for name, layer in model.named_modules():
        if name.startswith("net") and (name == "net" or [*layer.parameters(recurse=False)]):
            layer.register_forward_hook(partial(note, name))
    return found


def _in_support(site: Site, value: Tensor) -> Tensor:
    return constrained(site, value if site.support is None else transform_to(site.support)(value))


def _fixed_copy(module: nn.Module) -> Any:
    _fix(_trained(module := sharing(module)))
    return module


def _trained(module: nn.Module) -> list[Tensor]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def _fix(tensors: Sequence[Tensor]) -> None:
    for tensor, numbers in zip(tensors, fixed_numbers(tensors), strict=True):
        tensor.data.copy_(numbers)


def _samples(trace: Any) -> dict[str, Any]:
    nodes = poutine.util.prune_subsample_sites(trace).nodes.items()
    return {name: s for name, s in nodes if s["type"] == "sample" and not is_computed(s)}


def _result(name: str, numbers: np.ndarray, nudged: np.ndarray | None) -> Result:
    change = 0 if nudged is None or len(nudged) != len(numbers) else abs(nudged - numbers).max()
    return Result(name, numbers.tolist(), 5 * change + ROUNDING * abs(numbers).max())


def _sketch(values: Tensor) -> np.ndarray:
    """A few weighted sums, in which each element counts."""
    values = values.to_sparse().coalesce().values() if values.layout != torch.strided else values
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    row = values.detach().reshape(1, -1).cpu().float().nan_to_num(0, 0, 0)
    weighted = row * next(fixed_numbers([row]))
    pieces = weighted.tensor_split(max(1, min(NUMBERS_KEPT, row.numel())), 1)
    return np.array([float(piece.sum(dtype=torch.float64)) for piece in pieces])
