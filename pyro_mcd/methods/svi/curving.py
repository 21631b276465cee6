"""Giving trained members their curvature."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.turns import yield_to_threads
from pyro_mcd.curvature.covariance import Curvature
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.predictive.member import Member
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning.calibration import curvature_scale_for_labels, spectrum_of


@torch.inference_mode(False)
def curve(
    members: Sequence[Member], data: Dataset, settings: Settings, seed: int
) -> tuple[list[Member], Settings]:
    """The members with their curvature, and the settings with its structure and scale."""
    curvatures = []
    for index, member in enumerate(members):
        yield_to_threads()
        own_seed = spawn_seed(seed, index, 3)
        spectrum = spectrum_of(member, data.batches(own_seed), len(data), settings, own_seed)
        curvatures.append(Curvature.of(*spectrum))

    def curved(scale: float) -> list[Member]:
        pairs = zip(members, curvatures, strict=True)
        return [replace(member, curvature=curvature.scaled(scale)) for member, curvature in pairs]

    scale, is_open = settings.curvature_scale, settings.curvature_prior == "evidence"
    if scale is None and is_open and data.targets.classes is not None:
        scale = curvature_scale_for_labels(curved(1.0), data, seed)
    settings = replace(settings, curvature=curvatures[0].structure, curvature_scale=scale or 1.0)
    return curved(scale or 1.0), settings
