"""The steps that bring a file of any released format to today's.

Nothing knows of releases but this module and `old_checkpoints`, which has a checkpoint's steps.

Each step changes the content and the tensors in place. It writes out the values that it fills in,
so that no later change of a default alters what an old file means.
"""

from collections.abc import Callable
from typing import Any

import torch

from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.plain import Plain, Tensors
from pyro_mcd.io import old_checkpoints

FORMAT_VERSION = 4


def migrate(kind: str, version: int, content: Plain, tensors: Tensors, *context: Any) -> None:
    for start in range(version, FORMAT_VERSION):
        if step := _STEPS[kind].get(start):
            step(content, tensors, *context)


def _model_1_to_2(content: Plain, tensors: Tensors) -> None:
    # Settings that no search tried count as the user's, unless nothing was trained.
    tried = content["tuning"]["table"] if content["tuning"] else ()
    given = [k for k, value in content["settings"].items() if value is not None and k not in tried]
    content["given"] = given if content["records"] else []
    content["curvatures"] = []
    for member in content["members"]:
        # After an interrupted search, this stand-in was taken for the user's code.
        if member["likelihood"] == {"own": "AnyNoise"}:
            member["likelihood"] = {"name": "any-noise"}


def _model_2_to_3(content: Plain, tensors: Tensors) -> None:
    content.update(missing=[], as_given=False)
    # Only the later files of format 2 have these.
    content.setdefault("layout", None)
    content.setdefault("ignore_index", -100)
    for record in content["records"]:
        record.setdefault("validation", [])
    for member in content["members"]:
        member.setdefault("layout", None)
        member.setdefault("replaced_dropout", None)
        for factor in member["guide"].get("factors", {}).values():
            factor.setdefault("role", "weight" if factor["rows"][0] else "bias")
            factor.setdefault("point", False)
    for curvature in content["curvatures"]:
        curvature["sites"] = []
    for holder in (content["settings"], *content["members"]):
        if _is_mixture_density(holder):
            holder["likelihood"]["has_tail"] = False
    if any(_is_mixture_density(member) and member["layout"] for member in content["members"]):
        notify(
            "This file's mixture density was trained with the components of neighbouring "
            "elements mixed up, so its intervals are wrong. Fit it again."
        )


def _is_mixture_density(holder: Plain) -> bool:
    likelihood = holder.get("likelihood")
    return isinstance(likelihood, dict) and likelihood.get("name") == "mixture-density"


def _model_3_to_4(content: Plain, tensors: Tensors) -> None:
    place = 0
    for column in content["inputs"].get("table", {}).get("columns", ()):
        column.update(pools=False, zoned=None, quantiles=_quantiles(column, place, tensors))
        place += len(column["levels"]) or 1 + 2 * len(column["cycles"]) + column["flags_missing"]
    for name in [name for name in tensors if name.endswith("/link/typical")]:
        # Outputs have a spread of about 1, and their highest was not kept.
        tensors[name.replace("typical", "highest")] = tensors.pop(name) + 3
    for index, member in enumerate(content["members"]):
        own = f"member/{index}/model/likelihood."
        is_log_normal = (member.get("likelihood") or {}).get("name", "").endswith("log-normal")
        if is_log_normal and content["records"]:  # Training standardised the logarithms.
            tensors[f"{own}log_largest"] = tensors[f"{own}centre"] + 3.5 * tensors[f"{own}unit"]
        member.pop("by_element", None)
        member["supplied"] = {}
        member.get("hand_written", {}).update(promotes=False)
        _name_classes(member["guide"])
    for name in [name for name in tensors if name.endswith("/model/input_pull")]:
        tensors[name.removesuffix("pull") + "compression"] = tensors.pop(name)


def _quantiles(column: Plain, place: int, tensors: Tensors) -> list[float]:
    """From the column's median and range, and from how its input at `place` was standardised."""
    if column["levels"] or column["flags_missing"]:
        return []
    scores, prefix = torch.linspace(-3, 3, 41).double(), "member/0/model/input_"
    prefix = prefix if f"{prefix}unit" in tensors else "gp/x_"
    unit = tensors.get(f"{prefix}unit", scores[:0])
    if place >= len(unit):
        return [column["fill"]] * len(scores)
    if column["kind"] == "boolean":
        return (torch.special.ndtr(-scores) < tensors[f"{prefix}centre"][place]).double().tolist()
    values = column["fill"] + scores * unit[place].nan_to_num(posinf=0)
    return (values.clamp(*column["span"]) if column["span"] else values).tolist()


def _name_classes(guide: Plain) -> None:
    if guide["kind"] != "rows":
        guide["class"] = {"samples": "pyro_mcd.SampleGuide"}.get(guide["kind"], "")
        return
    # A subclass of the user's had no name, and the base class holds its families.
    guide["class"] = (
        "pyro_mcd."
        + {
            "dropout": "AutoDropout",
            "mean-field": "AutoMeanField",
            "concrete-dropout": "AutoConcreteDropout",
            "mixture": "AutoMixture",
            "map": "AutoPoint",
            None: "AutoFamily",
        }[guide.pop("name")]
    )
    guide["kind"], guide["families"] = "families", {}
    for site, factor in guide.pop("factors").items():
        arguments = {name: factor[name] for name in ("learn_scale", "learn_rate", "kl")}
        arguments["scale"] = 0.0 if factor["point"] else 1.0
        arguments["drop_rate"] = 0.5 if factor["drops"] else None
        family = {"class": "pyro_mcd.RowFamily", "arguments": arguments}
        guide["families"][site] = family | {"rows": factor["rows"], "role": factor["role"]}


# By the kind of file, and the format from which each step starts.
_STEPS: dict[str, dict[int, Callable[..., None]]] = {
    "model": {1: _model_1_to_2, 2: _model_2_to_3, 3: _model_3_to_4},
    "checkpoint": old_checkpoints.STEPS,
}
