"""MC dropout as an explicit Pyro guide: train it by SVI, compare it, and check it in ArviZ."""

import lazy_loader

__version__ = "0.1.0"

# The public names are listed in __init__.pyi. Each is imported on first use, so that the command
# line's help does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
