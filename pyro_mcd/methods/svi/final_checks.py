"""Checks on a final fit: against its score in the search, and against its own rows."""

import math

import torch

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.notices import notify
from pyro_mcd.data.problem import Problem
from pyro_mcd.models.bnn import BNN
from pyro_mcd.predictive.member import Member
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning.calibration import Score, held_out_score
from pyro_mcd.tuning.held_out import validation_folds
from pyro_mcd.tuning.misfit import has_random_folds, report_misfit
from pyro_mcd.tuning.numbers import NOISE_SCALES
from pyro_mcd.tuning.search import Choice
from pyro_mcd.tuning.validation import FEWER_DRAWS

# A member has gone badly if it loses this many nats for each target against the search's own fits,
# or has this many times their RMSE. For labels, it is this many times their log loss, and the
# smaller loss of nats.
LOST_NATS, RATIO, LABEL_NATS = 1.0, 2.5, 0.2
# With more effective parameters than this for each target, a network nearly passes through them.
MOST_PARAMETERS = 1 / 3


def without_poor_members(trained: list[Member], choice: Choice, problem: Problem) -> list[Member]:
    """With each member that went badly reported and, if any other is sound, left out.

    It is scored on the rows that the search held out. Unless the user set those aside, it has
    trained on them, so this finds training that failed and cannot find overfitting.
    """
    steps, seed = choice.settings.schedule.steps, problem.seed
    stopped = any(m.record and len(m.record.terms) < steps and not m.failure for m in trained)
    if choice.tuning is None or stopped or any(member.interrupted for member in trained):
        return trained
    table = choice.tuning.table
    chosen = table[table["chosen"]].iloc[0]
    expected = Score(chosen["log_density"], chosen.get("rmse", math.nan))
    held_out = [
        rows for _, rows in validation_folds(problem, choice.tuning.folds, spawn_seed(seed))
    ]
    scales = NOISE_SCALES if trained[0].model.noise else [1.0]

    def score(member: Member) -> Score:
        if member.failure:
            return Score()
        if isinstance(member.model, BNN):  # As the search's fits were, and as it will predict.
            member.model.likelihood.limit_to(problem.y)
        groups = [(rows, [member]) for rows in held_out]
        return held_out_score(problem, groups, scales, FEWER_DRAWS, seed)

    def is_sound(found: Score) -> bool:
        lost = (expected.log_density - found.log_density) / problem.y[0].numel()
        if problem.kind in ("class", "binary"):  # Guessing loses less than a nat on two classes.
            return not (lost > LABEL_NATS and found.log_density < RATIO * expected.log_density)
        return not (lost > LOST_NATS or found.rmse > RATIO * expected.rmse)

    scores = [score(fit) for fit in trained]
    bad = [place for place, found in enumerate(scores) if not is_sound(found)]
    if not bad or expected.log_density == -math.inf:
        return trained
    worst = min((scores[place] for place in bad), key=lambda found: found.log_density)
    where = (
        f"the validation rows, where the search had {_shown(expected)}"
        if problem.has_validation
        else f"rows that it trained on, where the search had {_shown(expected)} without seeing them"
    )
    sound = [fit for place, fit in enumerate(trained) if place not in bad]
    ending = "They are left out." if sound else "Try another seed, or a lower learning_rate."
    notify(
        f"{len(bad)} of {len(trained)} final fit(s) went badly: the worst scored {_shown(worst)} "
        f"on {where}. {ending}"
    )
    return sound or trained


def check_set_noise(trained: list[Member], choice: Choice, problem: Problem) -> None:
    """Hold a likelihood to the training rows, unless the search has held it to better ones.

    Noise that is learned would cover them whatever its shape, so they cannot test that.
    """
    judged = choice.tuning is not None and has_random_folds(problem)
    if not (judged or problem.epochs or trained[0].interrupted or trained[0].model.noise):
        groups = [(torch.arange(problem.size), trained)]
        report_misfit(choice.settings, problem, groups, held_out=False)


def check_curvature_rank(member: Member, settings: Settings, problem: Problem) -> None:
    """For a fit with no search. Its noise is that of rows which it may pass through.

    A full curvature makes up for that on new rows. One that keeps only a part cannot.
    """
    curvature, data = member.curvature, problem.data
    if curvature is None or curvature.structure == "full" or member.model.noise is None:
        return
    if settings.noise_scale or isinstance(settings.curvature, str) or data.targets.layout:
        return
    if curvature.effective_parameters > MOST_PARAMETERS * len(data) * data.targets.columns:
        notify(
            f"The network spends about {curvature.effective_parameters:.0f} parameters on "
            f"{len(data)} rows, and is too large for a full curvature, so its intervals are "
            "probably too narrow. Leave drop_rate or lengthscale unset (None, in an estimator) to "
            "set their width on held-out rows, or use posterior.conformal."
        )


def _shown(score: Score) -> str:
    if score.log_density == -math.inf:
        return "nothing, having diverged,"
    rmse = f" and an RMSE of {score.rmse:.3g}" if score.rmse >= 0 else ""
    return f"a log density of {score.log_density:.3g}{rmse}"
