"""A hand-written model's parameters and guide as JSON values and named tensors, and back."""

import torch
from torch import Tensor

from pyro_mcd._utils.global_state import seeded
from pyro_mcd._utils.plain import Plain, Schema, Tensors, prefixed, within
from pyro_mcd.guides.fitted import FittedGuide
from pyro_mcd.io.saved_guide import of_guide, to_guide
from pyro_mcd.models.batch import Batch, to_device
from pyro_mcd.models.hand_written.checks import explained
from pyro_mcd.models.hand_written.model import CallSignature, HandWritten
from pyro_mcd.models.hand_written.terms import Term
from pyro_mcd.models.layers import first_difference
from pyro_mcd.predictive.member import Member
from pyro_mcd.settings.settings import Settings

_SIGNATURE = Schema(
    CallSignature, "flat_x", "flat_y", "float64", "observed", "takes_batches", "promotes"
)


def of_hand_written(
    model: HandWritten, guide: FittedGuide, example: Batch
) -> tuple[Plain, Tensors]:
    """With a draw's density on made-up rows, by which `load` knows the model again."""
    described, guides = of_guide(guide)
    x, y = to_device(example, model.device), model.example[1]
    y = y.new_ones(2, *y.shape[1:])
    drawn = guide.sampler(list(model.sites), 1, 0)(range(1))
    values = {name: value[0] for name, value in zip(model.sites, drawn, strict=True)}
    with explained(
        "the model fails on made-up rows, of ones or numbers from 0 to 1, so it could not be loaded"
    ):
        density = _fingerprint(model, values, x, y)
    tensors = {"example/y": y, "example/density": density, **prefixed(values, "example/sites/")}
    tensors |= prefixed(dict(zip(model.own.names, model.own.leaves, strict=True)), "model/")
    size = None if model.data_size is None else int(model.data_size)
    content = {"hand_written": _SIGNATURE.write(model.signature), "rows": size, "guide": described}
    return content, tensors | prefixed(guides, "guide/")


def to_hand_written(
    content: Plain, tensors: Tensors, own: Settings, example: Batch, device: torch.device
) -> Member:
    assert own.model is not None
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
    x, y = to_device(example, device), tensors["example/y"]
    values, saved = within(tensors, "example/sites/"), within(tensors, "model/")
    with explained("model is not the saved one, since it fails on rows of the saved form"):
        model = HandWritten(own.model, _SIGNATURE.read(content["hand_written"]), (x, y))
    leaves = dict(zip(model.own.names, model.own.leaves, strict=True))
    both = leaves | model.typical_values(), saved | values
    present, wanted = ({name: tuple(t.shape) for name, t in each.items()} for each in both)
    if unlike := first_difference(present, wanted, "model", "the file"):
        raise ValueError(f"model is not the saved one: its {unlike}")
    for name, leaf in leaves.items():
        leaf.data = saved[name]
    found, expected = _fingerprint(model, values, x, y), tensors["example/density"]
    if found.shape != expected.shape or not found.allclose(expected, 1e-3, 1e-3, equal_nan=True):
        raise ValueError("model has the saved model's sites, but computes something else with them")
    model.observe(model.run(values, x, y)[model.signature.observed])
    model.find_row_terms()
    model.temperature = own.temperature or 1.0
    if content["rows"] is not None:
        model.data_size = torch.tensor(content["rows"], dtype=model.dtype, device=device)
    with seeded(0, device):
        guide = to_guide(content["guide"], within(tensors, "guide/"), model, own, lambda: (x, y))
    return Member(model, guide)


@torch.no_grad()
def _fingerprint(model: HandWritten, values: Tensors, x: Batch, y: Tensor) -> Tensor:
    site = model.run(values, x, y).get(model.signature.observed)
    return torch.empty(0) if site is None else Term.of(site).distribution.log_prob(site["value"])
