"""Keeping a long fit's progress in a file, from which it resumes exactly."""

import time
from dataclasses import replace
from typing import NoReturn

import torch
from torch import nn

from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.plain import Plain, Tensors, digest, plain, prefixed, within
from pyro_mcd._utils.writing import check_writable
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.problem import Problem
from pyro_mcd.inference.engine.trainer import Trainer
from pyro_mcd.inference.run import Checks
from pyro_mcd.io import schemas
from pyro_mcd.io.behaviour import Behaviour
from pyro_mcd.io.container import read_file, write_file
from pyro_mcd.io.old_checkpoints import Resumed
from pyro_mcd.io.saved_objects import of_object
from pyro_mcd.models.frozen import checksum
from pyro_mcd.settings.options import Options
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning.search import Choice


def identity_of(settings: Settings, options: Options, data: Dataset) -> Plain:
    """What a fit was asked for. The user's own code is known by its `Behaviour` instead."""
    asked = vars(settings) | dict.fromkeys(settings.own_code, "your own")
    asked["loss"] = settings.loss and of_object("loss", settings.loss)
    asked |= {name: getattr(options, name) for name in ("standardise", "precision", "seed")}
    rows = {"rows": data.digest, "validation rows": data.validation and data.validation.digest}
    return plain({"rows": rows, "settings": asked})


class Checkpoint:
    """The state of each of one fit's trainers, by seed, its checks and its chosen settings.

    Its `problem` and `per_example` are those with which the fit began. Another fit's file is never
    touched. docs/development.md describes the format.
    """

    def __init__(
        self, settings: Settings, options: Options, data: Dataset, problem: Problem, *, writes: bool
    ) -> None:
        assert options.checkpoint is not None
        self._path, self._seconds = check_writable(options.checkpoint), options.checkpoint_seconds
        self._writes, self._written = writes, time.monotonic()
        self._tensors: Tensors = {}
        self._starts: dict[int, dict[int, list[int]]] = {}
        fresh: Plain = {
            "identity": identity_of(settings, options, data),
            "start": _digest_of_start(settings),
            "units": schemas.of_units(problem.units),
            "behaviour": {"parts": {}},
            "choice": None,
            "drops_every_layer": False,
            "layers_by_type": False,
            "per_example": options.per_example,
            "checks": schemas.of_checks(Checks()),
        }
        content = fresh
        if self._path.exists():
            resumed = Resumed(settings, options, data, problem, fresh, self._refuse)
            content, self._tensors = read_file(self._path, "checkpoint", resumed)
            self._check_identity(content["identity"], fresh["identity"])
        self.per_example = content["per_example"]
        if options.per_example not in ("auto", self.per_example):
            self._refuse(f"with per_example={self.per_example!r}")
        if content["drops_every_layer"] and (model := problem.hand_written) is not None:
            problem = replace(problem, hand_written=model.with_every_layer_as_weights())
        problem = replace(problem, layers_by_type=content["layers_by_type"])
        self.problem = problem.in_units(schemas.to_units(content["units"]))
        behaviour = Behaviour.of(settings, self.problem)
        if difference := behaviour.difference(content["behaviour"]):
            self._refuse(difference)
        # A script that sets no seed builds other weights in every run, so this cannot be an error.
        if content["start"] != fresh["start"]:
            notify(
                f"The checkpoint {self._path} began from other weights than your network has now, "
                "and the fit goes on from the checkpoint's. To start from yours, delete it."
            )
        self._content: Plain = content | {"behaviour": behaviour.saved()}
        self._constants = behaviour.constants
        self.checks = schemas.to_checks(content["checks"])

    def _check_identity(self, then: Plain, now: Plain) -> None:
        for name, digest_now in now["rows"].items():
            if then["rows"][name] != digest_now:
                self._refuse(f"with other {name}")
        # A setting that is absent is unset, so that adding one changes no checkpoint.
        for name in now["settings"] | then["settings"]:
            if (old := then["settings"].get(name)) != (new := now["settings"].get(name)):
                self._refuse(f"with other settings: its {name} was {old}, and yours is {new}")

    def _refuse(self, cause: str) -> NoReturn:
        raise ValueError(
            f"the checkpoint {self._path} belongs to a fit {cause}. Give another path, or delete "
            "it to start again."
        )

    def restore_choice(self, given: Settings) -> Choice | None:
        if not (saved := self._content["choice"]):
            return None
        return Choice(
            schemas.to_settings(saved["settings"], **given.own_code),
            saved["reuse"],
            schemas.to_tuning(saved["tuning"]),
        )

    def record_choice(self, choice: Choice) -> None:
        self._content["choice"] = {
            "settings": schemas.of_settings(choice.settings),
            "tuning": schemas.of_tuning(choice.tuning),
            "reuse": choice.reuse,
        }
        self.write()

    def restore(self, seed: int, trainer: Trainer) -> None:
        self._starts[seed] = {
            place: checksum(tensor)
            for place, tensor in enumerate(trainer.state)
            if checksum(tensor[0] if len(trainer.replicas) > 1 else tensor) in self._constants
        }
        saved = within(self._tensors, f"{seed}/")
        if (terms := saved.pop("terms", None)) is not None:
            state = [saved.pop(str(place), own) for place, own in enumerate(trainer.state)]
            if saved or [t.shape for t in state] != [t.shape for t in trainer.state]:
                self._refuse("whose model or guide had other parameters, or other ones frozen")
            trainer.resume(terms, state)

    def record(self, seed: int, trainer: Trainer) -> None:
        """Keep a copy, since an interrupt may leave the trainer's own state in mid-step.

        The user's buffers, such as a graph, are left out until training changes them.
        """
        starts = self._starts[seed]
        for place in [at for at, start in starts.items() if checksum(trainer.state[at]) != start]:
            del starts[place]
        own = {place: tensor for place, tensor in enumerate(trainer.state) if place not in starts}
        state = {f"{seed}/{place}": tensor.to("cpu", copy=True) for place, tensor in own.items()}
        self._keep(state | {f"{seed}/terms": torch.from_numpy(trainer.terms().copy())})

    def restore_chains(self) -> Tensors:
        return within(self._tensors, "chains/")

    def record_chains(self, tensors: Tensors) -> None:
        self._keep(prefixed(tensors, "chains/"))

    def _keep(self, tensors: Tensors) -> None:
        self._tensors |= tensors
        if time.monotonic() - self._written >= self._seconds:
            self.write()

    def write(self) -> None:
        if self._writes:
            content = self._content | {"checks": schemas.of_checks(self.checks)}
            write_file(self._path, "checkpoint", content, self._tensors)
        self._written = time.monotonic()


def _digest_of_start(settings: Settings) -> str:
    """Of the weights that train in the user's module, if they have given one."""
    own = settings.model if settings.net is None else settings.net
    weights = own.parameters() if isinstance(own, nn.Module) else ()
    return digest("", [weight for weight in weights if weight.requires_grad])
