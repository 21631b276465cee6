"""What exists only so that the first release's files still open."""

from torch import nn
from torch.nn.modules.batchnorm import _NormBase


def was_spared_scaling(net: nn.Module) -> bool:
    """The first release's rule for its inputs, which that release's checkpoints still need."""
    return (
        not all(parameter.requires_grad for parameter in net.parameters())
        or any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in net.modules())
        or any(isinstance(m, _NormBase) and bool(m.num_batches_tracked) for m in net.modules())
    )
