"""A posterior as one file, and back. docs/saving.md describes the format."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from pyro_mcd import __version__
from pyro_mcd.data.columns import Column
from pyro_mcd.data.dataset import Inputs
from pyro_mcd.data.inputs import ArrayInputs, Part
from pyro_mcd.data.table_inputs import TableInputs
from pyro_mcd.data.targets import Targets
from pyro_mcd.files import PathLike, read_file, write_file
from pyro_mcd.guides.auto import AutoDropout
from pyro_mcd.inference.replica import Record
from pyro_mcd.models.likelihoods import Likelihood
from pyro_mcd.posterior import plain_data
from pyro_mcd.posterior.gp_posterior import GPPosterior
from pyro_mcd.posterior.placement import resolve_device
from pyro_mcd.posterior.plain_data import Plain
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.posterior.saved_member import Tensors, of_member, to_member, within
from pyro_mcd.reference.gp import GaussianProcess, Hyperparameters, Process
from pyro_mcd.reference.nuts import Convergence
from pyro_mcd.tuning.problem import Scaling
from pyro_mcd.tuning.settings import GUIDES, Settings


def save(posterior: Posterior, path: PathLike) -> None:
    members: list[Plain] = []
    tensors: Tensors = {}
    for index, member in enumerate(posterior.members):
        described, own = of_member(member, posterior.inputs.example())
        members.append(described)
        tensors |= {f"member/{index}/{name}": tensor for name, tensor in own.items()}
    for index, record in enumerate(posterior.records):
        tensors[f"history/{index}"] = torch.tensor(record.terms)
    targets, inputs = posterior.targets, posterior.inputs
    labels = None if targets.classes is None else list(map(plain_data.of_label, targets.classes))
    content = {
        "written_by": __version__,
        "settings": plain_data.of_settings(posterior.settings),
        "tuning": plain_data.of_tuning(posterior.tuning),
        "inputs": {"table" if isinstance(inputs, TableInputs) else "arrays": asdict(inputs)},
        "targets": vars(targets) | {"classes": labels},
        "class_type": None if targets.classes is None else targets.classes.dtype.str,
        "members": members,
        "records": [vars(record) | {"terms": None} for record in posterior.records],
        "convergence": posterior.convergence and asdict(posterior.convergence),
        "gp": None,
    }
    if isinstance(posterior, GPPosterior):
        content["gp"] = [process.hyperparameters._asdict() for process in posterior.gp.processes]
        tensors |= _gp_tensors(posterior.gp)
    write_file(path, "model", plain_data.plain(content), tensors)


@torch.inference_mode(False)
def load(
    path: PathLike,
    *,
    net: nn.Module | None = None,
    likelihood: Likelihood | None = None,
    guide: Callable[..., Any] | None = None,
    device: str | torch.device = "auto",
) -> Posterior:
    """The posterior that `Posterior.save` wrote. The file holds no code, so none runs.

    Args:
        path: the file.
        net, likelihood, guide: whichever of these were your own code, such as a network of the
            same class or Pyro's `AutoNormal`. Their weights come from the file.
        device: where to put it; "auto" takes CUDA if there is one.
    """
    content, tensors = read_file(path, "model")
    own = _own_code(path, content, net=net, likelihood=likelihood, guide=guide)
    settings = _settings(content, own)
    inputs, targets = _inputs(content["inputs"]), _targets(content)
    records = [
        replace(Record(**_tuples(values)), terms=tensors[f"history/{index}"].numpy())
        for index, values in enumerate(content["records"])
    ]
    if content["gp"] is not None:
        return GPPosterior(
            _gp(content["gp"], tensors, settings), records, settings, inputs, targets
        )
    place, code = resolve_device(device), Settings(**own)
    members = [
        to_member(described, within(tensors, f"member/{index}/"), code, inputs.example(), place)
        for index, described in enumerate(content["members"])
    ]
    tuning = plain_data.to_tuning(content["tuning"])
    convergence = content["convergence"] and Convergence(**content["convergence"])
    return Posterior(members, records, settings, tuning, inputs, targets, convergence)


def _own_code(path: PathLike, content: Plain, **given: Any) -> dict[str, Any]:
    settings, members = content["settings"], content["members"]
    likelihood = settings["likelihood"]
    needed = {
        "net": settings["net"],
        "likelihood": isinstance(likelihood, dict) and likelihood.get("own"),
        "guide": members and members[0]["guide"]["kind"] == "own" and settings["guide"]["own"],
    }
    for name, value in given.items():
        if needed[name] and value is None:
            raise ValueError(
                f"{path} was fitted with a {name} of your own ({needed[name]}), whose code a file "
                f"cannot hold: in Python, pass it, as in load(path, {name}=...)"
            )
        if (
            value is not None
            and not needed[name]
            and not (name == "guide" and isinstance(settings["guide"], dict))
        ):
            raise ValueError(f"{path} holds its own {name}, so leave {name}= out")
    return {name: value for name, value in given.items() if value is not None}


def _settings(content: Plain, own: dict[str, Any]) -> Settings:
    if isinstance(content["settings"]["guide"], dict):
        # A function made one of this library's guides, and its class can stand for it.
        own = {"guide": GUIDES.get(content["members"][0]["guide"].get("name"), AutoDropout)} | own
    return plain_data.to_settings(content["settings"], **own)


def _tuples(values: Plain) -> Plain:
    return {name: tuple(v) if isinstance(v, list) else v for name, v in values.items()}


def _inputs(content: Plain) -> Inputs:
    if table := content.get("table"):
        columns = tuple(Column(**_tuples(column)) for column in table["columns"])
        return TableInputs(columns, tuple(table["given"]))
    inputs = ArrayInputs(**_tuples(content["arrays"]))
    return replace(inputs, parts=tuple(Part(tuple(shape), kind) for shape, kind in inputs.parts))


def _targets(content: Plain) -> Targets:
    classes = content["targets"]["classes"]
    classes = classes and np.array(
        list(map(plain_data.to_label, classes)), dtype=content["class_type"]
    )
    return replace(Targets(**_tuples(content["targets"])), classes=classes)


def _gp_tensors(gp: GaussianProcess) -> Tensors:
    tensors = {"gp/x": gp.processes[0].x, "gp/y": torch.stack([p.y for p in gp.processes])}
    for name, scaling in (("x", gp.x_scaling), ("y", gp.y_scaling)):
        tensors |= {f"gp/{name}_centre": scaling.centre, f"gp/{name}_unit": scaling.unit}
    return tensors


def _gp(content: list[Plain], tensors: Tensors, settings: Settings) -> GaussianProcess:
    processes = [
        Process(tensors["gp/x"], y, str(settings.activation), Hyperparameters(**values))
        for y, values in zip(tensors["gp/y"], content, strict=True)
    ]
    units = (Scaling(tensors[f"gp/{name}_centre"], tensors[f"gp/{name}_unit"]) for name in "xy")
    return GaussianProcess(processes, *units)
