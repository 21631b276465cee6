"""Scoring a fit on the user's validation rows as it trains, and telling their callback."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pyro_mcd.data.problem import Problem
from pyro_mcd.inference.replica import Replica
from pyro_mcd.inference.run import Checks, Run
from pyro_mcd.predictive.member import Member
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning.calibration import held_out_score

DRAWS = 16


class FitMonitor:
    """Members that train one after another all stop at the step where the first was stopped."""

    def __init__(self, problem: Problem, settings: Settings, run: Run) -> None:
        self._problem, self._run, self._noise = problem, run, settings.noise_scale or 1.0
        self._checks = Checks() if run.checkpoint is None else run.checkpoint.checks
        if run.callback is None:  # That is how to go on with a fit that one has stopped.
            self._checks.stopped_at = None

    def validation(self, replica: Replica) -> dict[int, float]:
        """Its score at each step that was checked."""
        return self._checks.validation.setdefault(replica.seed, {})

    def check(self, replicas: Sequence[Replica], step: int, terms: NDArray[np.float64]) -> bool:
        checks, callback, seed = self._checks, self._run.callback, replicas[0].seed
        if checks.latest.get(seed) != step:
            scores = self._scores(replicas, step, terms)
            checks.latest[seed] = step
            if callback is not None and checks.stopped_at is None:
                # Only True stops it, since a logger may return a count of what it wrote.
                answer = callback(step, scores)
                stops = np.asarray(answer).dtype == bool and bool(answer)
                if stops if self._run.shard is None else any(self._run.shard.gather(stops)):
                    checks.stopped_at = step
        return checks.stopped_at is not None and step >= checks.stopped_at

    def _scores(
        self, replicas: Sequence[Replica], step: int, terms: NDArray[np.float64]
    ) -> dict[str, float]:
        problem, (log_likelihood, kl) = self._problem, np.nanmean(terms, (0, 1))
        scores = {
            "log_likelihood": float(log_likelihood + problem.total_log_jacobian),
            "kl": float(kl),
        }
        if problem.has_validation:
            for replica in replicas:
                groups = [(None, [Member(replica.model, replica.guide)])]
                score = held_out_score(problem, groups, [self._noise], DRAWS, replica.seed)
                self.validation(replica)[step] = score.log_density
            mean = np.mean([self.validation(replica)[step] for replica in replicas])
            scores["validation_log_density"] = float(mean)
        return scores
