"""Keeping a long fit's progress in a file, from which it resumes exactly."""

import re
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor, nn

from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.plain import Plain, Tensors, prefixed, within
from pyro_mcd._utils.writing import PathLike, check_writable
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.inference.engine.trainer import Engine, Trainer
from pyro_mcd.io import schemas
from pyro_mcd.io.container import FORMAT_VERSION, digest, read_file, write_file
from pyro_mcd.methods.base import Checks
from pyro_mcd.settings.options import Options
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning.search import Choice


@dataclass(frozen=True)
class Identity:
    """Digests of all that decides a fit's result.

    `fit` covers the rows, the settings and the seed. Several processes need agree on no more, since
    each may have built the user's module with other random weights, `frozen` or to `start` from.
    """

    fit: str
    validation: str = field(compare=False)
    frozen: dict[str, str] = field(compare=False)
    start: str = field(compare=False)


def identity_of(settings: Settings, options: Options, data: Dataset) -> Identity:
    asked = schemas.of_settings(settings), options.standardise, options.precision, int(options.seed)
    rows = data.identifying_tensors()
    rows += [] if data.weights is None else [data.weights]
    rows += [] if data.validation is None else [torch.tensor(len(data.validation))]
    own = settings.model if settings.net is None else settings.net
    tensors = own.state_dict(keep_vars=True) if isinstance(own, nn.Module) else {}
    tensors = {name: t for name, t in tensors.items() if isinstance(t, Tensor) and not t.is_sparse}
    frozen = [n for n, t in tensors.items() if isinstance(t, nn.Parameter) and not t.requires_grad]
    return Identity(
        digest(repr((asked, settings.net)), rows),
        digest("", [] if data.validation is None else data.validation.identifying_tensors()),
        {name: digest("", [tensors[name]]) for name in frozen},
        digest("", [tensor for name, tensor in tensors.items() if name not in frozen]),
    )


def how_it_began(path: PathLike | None) -> tuple[bool, bool | None]:
    """Whether in the first format and, if it has begun, whether with y in the network's units."""
    if path is None or not Path(path).is_file():
        return False, None
    content = read_file(path, "checkpoint")[0]
    return content.get("began_in", 1) == 1, content.get("in_own_units", False)


class Checkpoint:
    """The state of each of one fit's trainers, by seed, its checks and its chosen settings.

    A file with another `identity` is never touched. docs/development.md describes the format.
    """

    def __init__(
        self,
        path: PathLike,
        identity: Identity,
        seconds: float,
        *,
        writes: bool,
        in_own_units: bool,
    ) -> None:
        self._path, self._identity = check_writable(path), identity
        self._seconds, self._writes, self._written = seconds, writes, time.monotonic()
        self._choice: Plain = {}
        self.checks = Checks()
        self._began_in, self._in_own_units = FORMAT_VERSION, in_own_units
        self._tensors: dict[str, Tensor] = {}
        if self._path.exists():
            content, self._tensors = read_file(path, "checkpoint")
            self._check_identity(content)
            self._choice, self._began_in = content["notes"], content.get("began_in", 1)
            if "checks" in content:
                self.checks = schemas.to_checks(content["checks"])
            else:  # Earlier releases kept none, and never repeated the check at which they stood.
                terms = {name: t for name, t in self._tensors.items() if name.endswith("/terms")}
                self.checks.latest = {int(name.split("/")[0]): len(t) for name, t in terms.items()}

    def _check_identity(self, content: Plain) -> None:
        identity = self._identity
        if content["identity"] != identity.fit:
            self._refuse("with other data, settings or seed")
        if content.get("validation", identity.validation) != identity.validation:
            self._refuse("with other validation rows")
        then, now = content.get("frozen", identity.frozen), identity.frozen
        for names, cause in [
            ([name for name in now if name not in then], "that trained {}, which you have frozen"),
            ([name for name in then if name not in now], "that had frozen {}, which you have not"),
            (
                [name for name in now if then.get(name) != now[name]],
                "with other frozen weights in {}",
            ),
        ]:
            if names:
                self._refuse(cause.format(", ".join(names[:3]) + " and more" * (len(names) > 3)))
        # A script that sets no seed builds other weights in every run, so this cannot be an error.
        if (start := content.get("start", identity.start)) != identity.start:
            notify(
                f"The checkpoint {self._path} began from other weights than your network has now, "
                "and the fit goes on from the checkpoint's. To start from yours, delete it."
            )
        self._identity = replace(identity, start=start)

    def _refuse(self, cause: str) -> NoReturn:
        raise ValueError(
            f"the checkpoint {self._path} belongs to a fit {cause}. Give another path, or delete "
            "it to start again."
        )

    def restore_choice(self, given: Settings, engine: Engine) -> Choice | None:
        if not (saved := self._choice):
            return None
        own = {name: value for name, value in vars(given).items() if value is not None}
        return Choice(
            schemas.to_settings(saved["settings"], **own),
            replace(engine, reuse=saved["reuse"]),
            schemas.to_tuning(saved["tuning"]),
        )

    def record_choice(self, choice: Choice) -> None:
        self._choice = {
            "settings": schemas.of_settings(choice.settings),
            "tuning": schemas.of_tuning(choice.tuning),
            "reuse": choice.engine.reuse,
        }
        self.write()

    def restore(self, seed: int, trainer: Trainer) -> None:
        if (terms := self._tensors.get(f"{seed}/terms")) is not None:
            count = sum(bool(re.fullmatch(rf"{seed}/\d+", name)) for name in self._tensors)
            state = [self._tensors[f"{seed}/{index}"] for index in range(count)]
            if [t.shape for t in state] != [t.shape for t in trainer.step.state]:
                self._refuse("whose model or guide had other parameters, or other ones frozen")
            trainer.resume(terms, state)

    def record(self, seed: int, trainer: Trainer) -> None:
        """Keep a copy, since an interrupt may leave the trainer's own state in mid-step."""
        state = {f"{seed}/{i}": t.to("cpu", copy=True) for i, t in enumerate(trainer.step.state)}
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
            content = {
                "identity": self._identity.fit,
                "validation": self._identity.validation,
                "frozen": self._identity.frozen,
                "start": self._identity.start,
                "notes": self._choice,
                "checks": schemas.of_checks(self.checks),
                "began_in": self._began_in,
                "in_own_units": self._in_own_units,
            }
            write_file(self._path, "checkpoint", content, self._tensors)
        self._written = time.monotonic()
