"""A fit as one file, and back. docs/development.md describes the format."""

from dataclasses import replace
from typing import Any

import torch

from pyro_mcd import __version__
from pyro_mcd._utils.plain import Plain, plain, prefixed, within
from pyro_mcd._utils.writing import PathLike
from pyro_mcd.guides.named import split_name
from pyro_mcd.io import schemas
from pyro_mcd.io.container import read_file, write_file
from pyro_mcd.io.saved_guide import OURS, classes_of_the_user
from pyro_mcd.io.saved_hand_written import of_hand_written, to_hand_written
from pyro_mcd.io.saved_member import of_member, supplied_by_user, to_member
from pyro_mcd.methods.base import Fit
from pyro_mcd.methods.registry import METHODS
from pyro_mcd.models.hand_written.model import HandWritten
from pyro_mcd.settings.settings import Settings


def write_model(fit: Fit, path: PathLike) -> None:
    extra, tensors = fit.saved_form()
    members, supplied = [], supplied_by_user(fit.members, fit.inputs.example())
    for index, member in enumerate(fit.members):
        if isinstance(member.model, HandWritten):
            described, own = of_hand_written(member.model, member.guide, fit.inputs.example())
        else:
            described, own = of_member(member, fit.inputs.example(), supplied)
        members.append(described)
        tensors |= prefixed(own, f"member/{index}/")
    curvatures = []
    for index, curvature in enumerate(m.curvature for m in fit.members if m.curvature):
        described, own = schemas.of_curvature(curvature)
        curvatures.append(described)
        tensors |= prefixed(own, f"curvature/{index}/")
    for index, record in enumerate(fit.records):
        tensors[f"history/{index}"] = torch.tensor(record.terms)
    content = {
        "written_by": __version__,
        "settings": schemas.of_settings(fit.settings),
        "tuning": schemas.of_tuning(fit.tuning),
        "inputs": schemas.of_inputs(fit.inputs),
        **schemas.of_targets(fit.targets),
        "missing": fit.inputs.missing,
        "given": sorted(fit.given),
        "members": members,
        "curvatures": curvatures,
        "records": [
            schemas.RECORD.write(record)
            | {"terms": None, "validation": [*record.validation.items()]}
            for record in fit.records
        ],
        "convergence": fit.convergence and schemas.CONVERGENCE.write(fit.convergence),
        "gp": None,
    }
    write_file(path, "model", plain(content | extra), tensors)


def read_model(path: PathLike, device: torch.device, **code: Any) -> Fit:
    """`code` has the user's own for each setting that can be code, or else None."""
    content, tensors = read_file(path, "model")
    own = _own_code(path, content, **code)
    settings, inputs = _settings(content, own), schemas.to_inputs(content["inputs"])
    example = inputs.example()
    read = to_member if settings.model is None else to_hand_written
    records = [
        schemas.RECORD.read(
            values,
            terms=tensors[f"history/{index}"].numpy(),
            validation=dict(values["validation"]),
        )
        for index, values in enumerate(content["records"])
    ]
    members = [
        read(described, within(tensors, f"member/{index}/"), settings, example, device)
        for index, described in enumerate(content["members"])
    ]
    for index, record in enumerate(records[: len(members)]):
        members[index] = replace(members[index], record=record)
    for index, values in enumerate(content["curvatures"]):
        curvature = schemas.to_curvature(values, within(tensors, f"curvature/{index}/"), device)
        members[index] = replace(members[index], curvature=curvature)
    missing = tuple(content["missing"])
    common = Fit(
        settings=settings,
        inputs=replace(inputs, missing=missing),
        targets=replace(schemas.to_targets(content), missing=missing),
        members=members,
        tuning=schemas.to_tuning(content["tuning"]),
        convergence=content["convergence"] and schemas.CONVERGENCE.read(content["convergence"]),
        given=frozenset(content["given"]),
    )
    return METHODS[settings.method].restore(common, records, content, tensors)


def _own_code(path: PathLike, content: Plain, **given: Any) -> dict[str, Any]:
    settings = content["settings"]
    needed = {name: _own_name(settings.get(name)) for name in given}
    needed |= {name: settings.get(name) for name in ("net", "model")}
    guide = content["members"][0]["guide"] if content["members"] else None
    if guide is not None and guide["kind"] != "own":
        needed["guide"] = ", ".join(classes_of_the_user(guide))
    for name, value in given.items():
        if needed[name] and value is None:
            raise ValueError(
                f"{path} was fitted with a {name} of your own ({needed[name]}), whose code a file "
                f"cannot hold: in Python, pass it, as in load(path, {name}=...)"
            )
        is_same = name == "guide" and split_name(value)[0] == settings[name]
        if value is not None and not (needed[name] or _own_name(settings.get(name)) or is_same):
            raise ValueError(f"{path} holds its own {name}, so leave {name}= out")
    return {name: value for name, value in given.items() if value is not None}


def _own_name(saved: Any) -> str | None:
    return saved.get("own") if isinstance(saved, dict) else None


def _settings(content: Plain, own: Plain) -> Settings:
    if _own_name(content["settings"]["guide"]) and "guide" not in own:
        # A function made one of this library's guides, and its class can stand for it.
        own = {"guide": OURS[content["members"][0]["guide"]["class"]], **own}
    return schemas.to_settings(content["settings"], **own)
