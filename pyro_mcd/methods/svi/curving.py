"""Giving trained members their curvature."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.turns import yield_to_threads
from pyro_mcd.curvature.covariance import Curvature
from pyro_mcd.curvature.own_prior import check_size, under_own_prior
from pyro_mcd.curvature.sites import Use
from pyro_mcd.curvature.structure import choose_structure
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.problem import Problem
from pyro_mcd.models.bnn import as_network
from pyro_mcd.models.own_prior import FlatPriorError
from pyro_mcd.models.roles import Layers, last_layer, parameters_in
from pyro_mcd.predictive.member import Member
from pyro_mcd.settings.building import build_replica
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning import calibration
from pyro_mcd.tuning.plan import with_defaults
from pyro_mcd.tuning.spectra import prior_precision, spectrum_of


def check_curvature(settings: Settings, problem: Problem) -> None:
    """Its limits should not be met only after training."""
    if settings.curvature_doubt and problem.kind != "real":
        raise ValueError("curvature_doubt is for real targets, and not for labels or counts")
    if (model := problem.hand_written) is not None:
        copy.deepcopy(model).expose_location()
        check_size(settings.curvature, model.weight_count)
        return
    settings = with_defaults(settings, problem)
    if settings.prior is not None and settings.curvature_prior == "lengthscale":
        _check_prior(settings, problem)
    if isinstance(settings.curvature, str):
        weights = build_replica(settings, problem, 0).model.weight_count
        choose_structure(settings.curvature, problem.size * problem.y[0].numel(), weights)


def _check_prior(settings: Settings, problem: Problem) -> None:
    network = as_network(build_replica(settings, problem, 0).model, "curvature")
    network.prior_units(network.initial_weights())


def with_curvature_prior(settings: Settings, problem: Problem) -> Settings:
    """With "auto" left to the default, if the prior has a curvature, or else to the evidence."""
    if settings.curvature_prior != "auto":
        return settings
    own = replace(settings, curvature_prior=None)
    try:
        if own.prior is not None:
            _check_prior(with_defaults(own, problem), problem)
    except FlatPriorError:
        return replace(settings, curvature_prior="evidence")
    return own


def uses_in(layers: Layers, member: Member, data: Dataset) -> dict[str, Use]:
    """For a curvature that covers only the random weights of these layers."""
    model = as_network(member.model, "layers")
    if layers == "last":
        order = (name for name in model.widths(data.x) if f"net.{name}" in model.sites)
        layers = last_layer(model.net, order, is_trained=True)
    chosen = parameters_in(model.net, layers)
    if not (uses := [site for site in model.sites if site.removeprefix("net.") in chosen]):
        raise ValueError(f"layers: none of {layers!r} was random in this fit; see its summary()")
    return dict.fromkeys(uses, "added")


@torch.inference_mode(False)
def curve(
    members: Sequence[Member],
    data: Dataset,
    settings: Settings,
    given: Collection[str],
    seed: int,
    uses: dict[str, Use] | None = None,
) -> tuple[list[Member], Settings]:
    """The members with their curvature, and the settings with its structure and scale."""
    curved = []
    for index, member in enumerate(members):
        yield_to_threads()
        bare = replace(member, curvature=None)
        curvature = _curvature(bare, data, settings, spawn_seed(seed, index, 3), uses)
        curved.append(replace(member, curvature=curvature))
    scale, rows, columns = settings.curvature_scale or 1.0, [], data.targets.columns
    if calibration.needs_link(curved[0]):
        rows = calibration.link_rows(curved[0], data.batches(seed), seed)
        scales = calibration.open_scales(settings, curved[0], given)
        curved = calibration.linked(curved, rows, columns, settings, scales)
        scale = calibration.scale_on_training_rows(curved, rows, columns, scales)
    curved = [replace(m, curvature=m.curvature and m.curvature.scaled(scale)) for m in curved]
    if settings.curvature_doubt:
        curved = calibration.with_doubt(curved, settings.curvature_doubt)
    if rows and ("curvature_scale" in given or calibration.is_fixed(settings, curved[0], given)):
        calibration.report_bent_labels(curved, rows, columns)
    return curved, replace(settings, curvature=curvature.structure, curvature_scale=scale)


def _curvature(
    member: Member, data: Dataset, settings: Settings, seed: int, uses: dict[str, Use] | None
) -> Curvature:
    if member.model.is_hand_written:
        structure = settings.curvature or True
        return under_own_prior(member.covered(), member.guide, data, structure, seed)
    spectrum = spectrum_of(member, data.batches(seed), len(data), settings, seed, uses)
    return replace(Curvature.of(spectrum, prior_precision(settings)), sites=uses or {})
