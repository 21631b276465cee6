"""High effort: the members of a plain fit, mixed with the chains of a sampler.

The chains predict better among the training rows. The trained members were calibrated on held-out
rows, and their curvature widens away from the data, so they bound what the chains can get wrong.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.notices import DivergenceError, collected_notices, notify
from pyro_mcd._utils.plain import Plain, Tensors
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.problem import Problem
from pyro_mcd.guides.samples import SampleGuide
from pyro_mcd.inference.replica import Record
from pyro_mcd.inference.run import Run
from pyro_mcd.likelihoods.base import as_likelihood
from pyro_mcd.likelihoods.log_normal import LogNormal
from pyro_mcd.methods.base import Fit
from pyro_mcd.methods.sampling.method import MCLMC
from pyro_mcd.methods.svi import method as svi
from pyro_mcd.models.batch import parts
from pyro_mcd.predictive.draws import Draws
from pyro_mcd.predictive.member import Member
from pyro_mcd.predictive.passes import Passes
from pyro_mcd.settings.options import Options
from pyro_mcd.settings.settings import Settings, takes
from pyro_mcd.tuning.misfit import has_few_values
from pyro_mcd.tuning.numbers import LARGE_ROWS
from pyro_mcd.tuning.search import Tuning

TRAINED, CHAINS, SAMPLES = 4, 8, 125
# A chain is cut into this many members, so the chains have four fifths of the weight. With much
# more, the trained members could not hold up the ends of a 90% interval.
PIECES = 2
# Without chains, all the members are trained, unless they would have this many inputs in all.
MOST_INPUTS = 10_000
# A chain's thinning is this over its weights × rows, up to the most. Shorter chains do not pay.
WORK, MOST_THINNING, LEAST_THINNING = 4.5e8, 500, 50
# A label says less than a number, so its chains mix sooner.
LABEL_THINNING = 150
# A gate slows the chains, but with more inputs than this they need it to ignore useless ones.
UNGATED_INPUTS = 16
# Chains stay narrow far from the rows, and so dilute the trained members there. To widen those by
# the dilution to this power keeps about the 90% interval that they had alone.
DILUTION_POWER = 0.75
# A chain has failed if it scores its training targets this far below the search's held-out ones.
FAILED_NATS, JUDGING_DRAWS = 0.1, 32


class MixedFit(svi.SVIFit):
    """The trained members come first. `settings` describe those, and the chains' lengths."""

    def trained_part(self) -> svi.SVIFit:
        trained = [member for member in self.members if not isinstance(member.guide, SampleGuide)]
        return replace(svi.SVIFit(**vars(self)), members=trained)

    def trained_further(
        self, data: Dataset, given: Settings, seed: int, progress: bool | None
    ) -> Any:
        """New chains take the place of the old."""
        fit = self.trained_part().trained_further(data, given, seed, progress)
        asked = Settings(**{name: getattr(self.settings, name) for name in self.given})
        problem = Problem.resumed(data, copy.deepcopy(fit.member().model))
        problem = replace(problem, seed=seed, probe=None)  # The chains have another network.
        return _with_chains(fit, _sampler(asked, problem), problem, Run(progress=progress))

    def with_curvature(self, data: Dataset, asked: Settings, seed: int) -> Any:
        fit = self.trained_part().with_curvature(data, asked, seed)
        return replace(
            MixedFit(**vars(fit)), members=fit.members + self.members[len(fit.members) :]
        )

    @classmethod
    def objective(cls, fits: Sequence[Self]) -> dict[str, float]:
        return {}


def check(settings: Settings, problem: Problem, options: Options) -> None:
    svi.check(settings, problem, options)
    _sampler(settings, problem, options.distributed)


def fit_each(
    settings: Settings, problems: Sequence[Problem], run: Run
) -> list[Fit | DivergenceError]:
    samplers = [_sampler(settings, problem, run.shard is not None) for problem in problems]
    room = MOST_INPUTS // parts(problems[0].x)[0].shape[-1]
    members = TRAINED if all(samplers) else max(TRAINED, min(TRAINED + CHAINS, room))
    fits = svi.fit_each(settings.filled({"ensemble": members}), problems, run)
    results: list[Fit | DivergenceError] = []
    for fit, sampler, problem in zip(fits, samplers, problems, strict=False):
        if isinstance(fit, DivergenceError):
            results.append(fit)
            continue
        mixed = _with_chains(replace(fit, given=settings.names_set), sampler, problem, run)
        results.append(mixed)
        if any(member.interrupted for member in mixed.members):
            break
    return results


def restore(common: Fit, records: list[Record], content: Plain, tensors: Tensors) -> MixedFit:
    return MixedFit(**vars(common))


def _sampler(given: Settings, problem: Problem, is_shared: bool = False) -> Settings | None:
    """The chains' settings but for their noise, or None if these rows are not for sampling."""
    own = {name: value for name, value in vars(given).items() if takes("mclmc", name)}
    own["guide"] = "mclmc"
    settings = Settings(**own).filled(
        {"chains": CHAINS, "samples": SAMPLES, "lengthscale": "learned", "activation": "silu"}
    )
    inputs = parts(problem.x)[0].shape[-1]
    if given.hidden is None and inputs > UNGATED_INPUTS:
        settings = settings.filled({"gate": 1.0})
    is_asked, dependence = given.chains or given.samples or given.thinning, problem.data.dependence
    # Nothing holds rows out for the chains, so they would take related rows for independent ones.
    are_related = dependence.groups is not None or dependence.times is not None
    if not is_asked and (are_related or not inputs < problem.size < LARGE_ROWS):
        return None
    alone = replace(problem, data=replace(problem.data, validation=None))
    try:
        MCLMC.check(settings, alone, Options(distributed=is_shared))
    except ValueError:
        if is_asked:
            raise
        return None
    most = LABEL_THINNING if problem.kind in ("class", "binary") else MOST_THINNING
    thinning = min(most, int(WORK / MCLMC.work(settings, problem)))
    if not is_asked and thinning < LEAST_THINNING:
        return None
    return settings.filled({"thinning": max(1, thinning)})


def _with_chains(fit: Fit, sampler: Settings | None, problem: Problem, run: Run) -> MixedFit:
    members, settings = fit.members, fit.settings
    if sampler is not None and not any(member.interrupted for member in members):
        sampler = sampler.filled({"likelihood": _likelihood(settings, problem)})
        seed = spawn_seed(problem.seed, 0, 6)
        problem = replace(problem.for_likelihood(sampler.likelihood), seed=seed)
        try:
            with collected_notices():  # The chains are not meant to agree.
                rows = _dequantised(problem, _is_in_logs(sampler))
                (sampled,) = MCLMC.fit_each(sampler, [rows], replace(run, callback=None))
            chains = _sound_chains(sampled, fit.tuning, problem.data)
            if problem.kind == "real" and "curvature_scale" not in fit.given:
                factor = (1 + len(chains) / len(members)) ** DILUTION_POWER
                members = [member.widened(factor) for member in members]
            members = members + chains
            lengths = {name: getattr(sampled.settings, name) for name in MCLMC.defaults}
            settings = replace(settings, **lengths)
        except KeyboardInterrupt:
            members = [member.as_interrupted() for member in members]
        except DivergenceError as error:
            notify(f"The chains are left out. {error}")
    return replace(MixedFit(**vars(fit)), members=members, settings=settings)


def _likelihood(trained: Settings, problem: Problem) -> Any:
    """Noise that varies by row, on the scale that the search chose."""
    if problem.kind != "real":
        return trained.likelihood
    if _is_in_logs(trained):
        return "heteroscedastic-log-normal"
    # Heavy tails would let a chain be sure of a value that many rows have, and often wrong.
    # Only an outlier for which the search chose them needs them more.
    chose_tails = as_likelihood(trained.likelihood or "gaussian").tolerates_outliers
    needs_tails = chose_tails and problem.data.target_outliers
    is_light = any(map(has_few_values, problem.data.y.T)) and not needs_tails
    return "heteroscedastic" if is_light else "heteroscedastic-t"


def _is_in_logs(settings: Settings) -> bool:
    return isinstance(as_likelihood(settings.likelihood or "gaussian"), LogNormal)


def _dequantised(problem: Problem, in_logs: bool) -> Problem:
    """With values that repeat spread evenly, up to halfway to the nearest other value.

    A chain would otherwise learn a staircase and lose its noise, since peaks earn any density.
    """
    if problem.kind != "real":
        return problem
    y, rng = problem.data.y.clone(), np.random.default_rng(problem.seed)
    for column in filter(has_few_values, y.T):
        known = ~column.isnan()
        own = column[known].log() if in_logs else column[known]
        values, places = own.unique(return_inverse=True)
        gaps = nn.functional.pad(values.diff(), (1, 1), value=math.inf)
        nearest = gaps[:-1].minimum(gaps[1:])[places]
        own += nearest * own.new_tensor(rng.uniform(-0.5, 0.5, len(own)))
        column[known] = own.exp() if in_logs else own
    return replace(problem, data=replace(problem.data, y=y))


def _sound_chains(sampled: Fit, tuning: Tuning | None, data: Dataset) -> list[Member]:
    """The pieces of each chain that has not failed, as members."""
    whole, guide = sampled.member(), sampled.chains
    assert guide is not None and whole.record is not None  # noqa: PT018
    count, share = len(guide.values), 1 / (PIECES * len(guide.values))
    times = {name: share * getattr(whole.record, name) for name in ("seconds", "compile_seconds")}
    record = replace(whole.record, **times)

    def member(values: Tensor) -> Member:
        return Member(copy.deepcopy(whole.model), SampleGuide(values.clone(), guide.shapes), record)

    sound = list(guide.values.split(1))
    if tuning is not None:
        searched = tuning.table.query("chosen")["log_density"].item()
        lowest = searched - FAILED_NATS * data.y[0].numel()
        sound = [chain for chain in sound if _log_density(member(chain), data) >= lowest]
    if len(sound) < count:
        notify(f"{count - len(sound)} of {count} chains fit the rows poorly, and are left out.")
    return [member(piece) for chain in sound for piece in chain.chunk(PIECES, 1)]


def _log_density(member: Member, data: Dataset) -> float:
    passes = Passes(Draws([member], JUDGING_DRAWS, 0), [data.x], len(data), data.targets)
    (terms,) = passes.over(lambda b: [b.mixture.log_prob(b.log_likelihood(data.y[b.rows]))])
    # The search does not score an outlier either, since it would drown the other rows.
    outliers = [row for each in data.target_outliers for row in each.rows.tolist()]
    return float(np.delete(terms.numpy(), outliers).mean())
