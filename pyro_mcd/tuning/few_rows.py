"""The widths of a regression that has too few rows to hold any out."""

from collections.abc import Sequence

from pyro_mcd.curvature.covariance import Curvature
from pyro_mcd.curvature.precision import solve_precision
from pyro_mcd.data.dataset import Examples
from pyro_mcd.likelihoods.densities import on_additive_scale
from pyro_mcd.predictive.member import Member
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning.spectra import prior_precision, spectrum_of

NOISE_ITERATIONS = 5
# The curvature's prior spreads the function at most this many times the noise.
WIDEST_PRIOR = 2.0


def widen_for_few_rows(members: Sequence[Member], rows: Examples, settings: Settings) -> Settings:
    """Set the noise and the curvature's scale of a fit to a few distinct `rows`.

    A network can pass through them all, and none can be held out to show it up.
    """
    scales = [1.0]
    for member in members:
        _widen_noise(member, rows, settings)
        if prior_precision(settings) is None:
            spectrum = spectrum_of(member, [rows], len(rows.y), settings, 0)
            # At the rows, the mean of J Jᵀ / λ over the noise's variance.
            precision = solve_precision(spectrum, spectrum.values, None).prior
            ratio = float(spectrum.values.sum()) / precision / spectrum.observations
            scales.append(WIDEST_PRIOR / ratio**0.5)
    return settings.filled({"curvature_scale": float(f"{min(scales):.2g}")})


def _widen_noise(member: Member, rows: Examples, settings: Settings) -> None:
    """To the squared residuals, and one more of the target's spread, over the degrees of freedom.

    That spread comes from the same few rows, so the result is widened as Student's interval is.
    """
    from scipy.special import ndtri, stdtrit

    likelihood, jacobian, y = member.network.likelihood, member.jacobian(), rows.y
    counts = (~y.isnan()).sum(0).to(member.model.device)
    for _ in range(NOISE_ITERATIONS):
        spectrum = spectrum_of(member, [rows], len(y), settings, 0)
        fitted = Curvature.of(spectrum, prior_precision(settings))
        freedom = 1 + (counts.double() - fitted.effective_parameters / y.shape[1]).clamp_min(0)
        with jacobian.differentiating():
            noise = likelihood(jacobian.outputs(jacobian.prepared(rows.x)).double())
        noise, observed = on_additive_scale(noise, y)
        squares = (noise.mean - observed.to(noise.mean)).square().nansum(0)
        squares = squares + likelihood.target_unit() ** 2
        likelihood.scale_noise((squares / freedom / noise.variance.mean(0)).sqrt())
    likelihood.scale_noise(float(stdtrit(max(1, len(y) - 1), 0.95) / ndtri(0.95)))
