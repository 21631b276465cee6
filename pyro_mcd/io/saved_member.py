"""One Pyro model and guide as JSON values and named tensors, and back."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _NormBase

from pyro_mcd._utils.global_state import seeded
from pyro_mcd._utils.plain import Plain, Tensors, as_tuple, digest, named_tensors, prefixed, within
from pyro_mcd.guides.uses import Rows
from pyro_mcd.io.saved_guide import fixed_draw, of_guide, to_guide
from pyro_mcd.io.schemas import of_likelihood, to_likelihood
from pyro_mcd.models.base import Found
from pyro_mcd.models.batch import Batch, floats_as, parts, rebuilt, to_device
from pyro_mcd.models.bnn import BNN
from pyro_mcd.models.frozen import dense_parts, sharing
from pyro_mcd.models.layers import evaluating, first_difference
from pyro_mcd.models.layout import Layout
from pyro_mcd.models.mlp import MLP
from pyro_mcd.models.probe import in_training
from pyro_mcd.models.roles import Role, frozen_in
from pyro_mcd.predictive.member import Member
from pyro_mcd.settings.settings import Settings

# By name, for the tensors that a file leaves to the network that `load` is passed.
Digests = dict[str, str | None]
# Wide enough for another device's rounding, as a share of the outputs' size.
OUTPUT_TOLERANCE = 1e-2


def supplied_by_user(members: Sequence[Member], example: Batch) -> Digests:
    """What came with the user's network, is not trained, and is the same in every member."""
    models = [m.model for m in members if isinstance(m.model, BNN) and not m.model.is_built_in]
    first, *others = [_supplied(model, example) for model in models] or [{}]
    return dict(each for each in first.items() if all(each in own.items() for own in others))


def _supplied(model: BNN, example: Batch) -> Digests:
    model.frozen.check()
    net, tensors = model.net, named_tensors(model.net)
    if not (unchanged := model.frozen.unchanged(tensors)):
        return {}
    changed, read = in_training(net, example)
    statistics = {id(b) for m in net.modules() if isinstance(m, _NormBase) for b in m.buffers()}
    trained_shapes = {tensors[name].shape for name in model.roles.keys() - frozen_in(model.roles)}

    def is_stored(name: str, tensor: Tensor) -> bool:
        if name in model.roles:  # A head that a trained copy has replaced is random in each build.
            return name not in read and tensor.shape in trained_shapes
        return name in changed or id(tensor) in statistics or name.endswith("padding_vector")

    # A buffer that is no part of the `state_dict` is one that the network's code works out.
    persistent = set(map(id, net.state_dict(keep_vars=True).values()))
    return {
        name: _digest(tensor) if id(tensor) in persistent else None
        for name, tensor in unchanged.items()
        if not is_stored(name, tensor)
    }


def _digest(tensor: Tensor) -> str:
    """It is the same after the network is converted to another precision."""
    values = (part.float() if part.is_floating_point() else part for part in dense_parts(tensor))
    return digest(str(tuple(tensor.shape)), values)


def of_member(
    member: Member, example: Batch, supplied: Digests | None = None
) -> tuple[Plain, Tensors]:
    model, guide = member.network, member.guide
    net = model.net
    described, guides = of_guide(guide)
    own, weights = named_tensors(model), model.initial_weights()
    for name in (supplied := supplied or {}):
        del own[f"net.{name}"]
    if described["kind"] == "families":  # The initial weights have had their use.
        own = {name: tensor for name, tensor in own.items() if name not in model.sites}
        weights = _centres(guide, model)
    tensors = prefixed(guides, "guide/") | prefixed(own, "model/")
    if (arguments := model.runner.saved_arguments()) is None:
        tensors |= _fingerprint(model, weights, example)
    if model.own_prior is not None:
        tensors["example/log_prior"] = model.log_prior(weights)
    content = {
        "mlp": arguments,
        "supplied": supplied,
        "shapes": {name: tuple(tensor.shape) for name, tensor in net.named_parameters()},
        "treatments": {name: [t.kind, t.why, t.rows] for name, t in model.roles.items()},
        "float64": weights[0].dtype == torch.float64,
        "learns_prior": model.learns_prior,
        "likelihood": of_likelihood(model.likelihood),
        "guide": described,
        "layout": model.layout,
        "replaced_dropout": model.replaced_dropout,
    }
    return content, tensors


def to_member(
    content: Plain, tensors: Tensors, own: Settings, example: Batch, device: torch.device
) -> Member:
    """`own` are the fit's settings, with the code that the user has passed again."""
    has_families = content["guide"]["kind"] == "families"
    with seeded(0, device):
        model = _model(content, own)
        _check_supplied(model, content["supplied"])
        elsewhere = {f"net.{name}" for name in content["supplied"]}
        _fill(
            model, within(tensors, "model/"), elsewhere.union(model.sites if has_families else ())
        )
        model.to(device).eval()
        pair = partial(_example_pair, model, example)
        guide = to_guide(content["guide"], within(tensors, "guide/"), model, own, pair)
        if has_families:
            torch._foreach_copy_(model.initial_weights(), _centres(guide, model))
    if (saved := tensors.get("example/log_prior")) is not None and not (
        model.log_prior(model.initial_weights()).cpu().isclose(saved, 1e-4)
    ):
        raise ValueError("prior is not the saved one: it gives the weights another density")
    if "example/output" in tensors:
        x = rebuilt(example, [tensors[f"example/{place}"] for place in range(len(parts(example)))])
        found = _fingerprint(model, model.initial_weights(), x).get("example/output")
        saved = tensors["example/output"]
        tolerance = OUTPUT_TOLERANCE * saved.abs().max()
        if found is None or found.shape != saved.shape or (found - saved).abs().max() > tolerance:
            raise ValueError(
                "net has the saved network's parameters, but computes something else with them; "
                "check its activations and its forward method"
            )
    return Member(model, guide)


def _centres(guide: Any, model: BNN) -> list[Tensor]:
    """Weights that the guide's tensors alone decide, to stand for the network's own."""
    families = guide.families()
    found = (
        families[site].gaussian_parameters() or [fixed_draw(families[site])] for site in model.sites
    )
    return [each[0].detach() for each in found]


def _fingerprint(model: BNN, weights: list[Tensor], example: Batch) -> Tensors:
    """Made-up rows and the network's outputs for them, unless it refuses them or is random."""
    device, outputs = weights[0].device, []
    x = to_device(floats_as(example, weights[0].dtype), device)
    for seed in (0, 1):
        try:
            with torch.no_grad(), evaluating(model), seeded(seed, device):
                outputs.append(model.run(weights, x).cpu())
        except (RuntimeError, ValueError, IndexError):
            return {}
    if not torch.allclose(outputs[0], outputs[1], rtol=1e-4):
        return {}
    # A dense output may be far larger than the network.
    output = outputs[0].flatten()[:: 1 + outputs[0].numel() // 4096] if model.layout else outputs[0]
    return {f"example/{i}": part for i, part in enumerate(parts(x))} | {"example/output": output}


def _model(content: Plain, own: Settings) -> BNN:
    net = own.net if own.net is not None else MLP(*content["mlp"])
    given = {name: f"of shape {tuple(p.shape)}" for name, p in net.named_parameters()}
    saved = {name: f"of shape {tuple(shape)}" for name, shape in content["shapes"].items()}
    if unlike := first_difference(given, saved, "net", "the file"):
        raise ValueError(f"net is not the saved network: its parameter {unlike}")
    roles = {
        name: Role(kind, why, rows and Rows.of_plain(rows))
        for name, (kind, why, rows) in content["treatments"].items()
    }
    net = sharing(net, frozen_in(roles)).to(torch.float64 if content["float64"] else torch.float32)
    is_own = "own" in (described := content["likelihood"])
    likelihood: Any = own.likelihood if is_own else to_likelihood(described)
    lengthscale: Any = "learned" if content["learns_prior"] else None
    objective: Any = {"prior": own.prior, "temperature": own.temperature or 1.0}
    layout, replaced = content["layout"], as_tuple(content["replaced_dropout"])
    found = Found(layout and Layout(*layout), replaced_dropout=replaced)
    return BNN(net, lengthscale, likelihood, layers=roles, found=found, **objective)


def _check_supplied(model: BNN, supplied: Digests) -> None:
    present = named_tensors(model.net)
    for name, saved in supplied.items():
        if saved and (name not in present or _digest(present[name]) != saved):
            raise ValueError(
                f"net is not the saved network: its {name!r} has other values. The file holds only "
                "what was trained, so give net the frozen weights and the buffers that it had in "
                "the fit, as with net.load_state_dict. With new ones, fit it again."
            )


def _fill(model: BNN, tensors: Tensors, elsewhere: set[str]) -> None:
    present = named_tensors(model)
    if unsaved := set(present) - set(tensors) - elsewhere:
        raise ValueError(f"the network or likelihood has {sorted(unsaved)}, which were not saved")
    for name, tensor in tensors.items():
        path, _, attribute = name.rpartition(".")
        if name in present:
            present[name].data = tensor
        elif attribute in model.get_submodule(path)._buffers:  # Units start as None.
            setattr(model.get_submodule(path), attribute, tensor)
        else:
            raise ValueError(
                f"the saved model has {name!r}, which this network or likelihood lacks"
            )


def _example_pair(model: BNN, example: Batch) -> tuple[Batch, Tensor]:
    x = to_device(example, model.device)
    with torch.no_grad(), pyro.validation_enabled(False), pyro.poutine.block():
        return x, model.observation(model.outputs(model.initial_weights(), x)).sample()
