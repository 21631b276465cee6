"""What exists only so that the first release's files still open."""

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from pyro_mcd._utils.plain import Plain
from pyro_mcd.models.layout import IGNORED


def missing_content(content: Plain) -> Plain:
    """What it lacks. Settings that no search tried count as the user's, unless nothing trained."""
    tried = content["tuning"]["table"] if content["tuning"] else ()
    given = [k for k, value in content["settings"].items() if value is not None and k not in tried]
    return {
        "given": given if content["records"] else [],
        "curvatures": [],
        "layout": None,
        "ignore_index": IGNORED,
    }


def name_any_noise(content: Plain, own: Plain) -> None:
    """After an interrupted search, the first release took `AnyNoise` for the user's code."""
    for member in content["members"]:
        if member.get("likelihood") == {"own": "AnyNoise"} and "likelihood" not in own:
            member["likelihood"] = {"name": "any-noise"}


def was_spared_scaling(net: nn.Module) -> bool:
    """The first release's rule for its inputs, which that release's checkpoints still need."""
    return (
        not all(parameter.requires_grad for parameter in net.parameters())
        or any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in net.modules())
        or any(isinstance(m, _NormBase) and bool(m.num_batches_tracked) for m in net.modules())
    )
