"""How far each part of the approximation can be trusted, and what to do where it can't."""

import numpy as np

from numpyro_ode.infer.importance import smoothed_weights
from numpyro_ode.infer.inla.designs import AMPLE_EFFICIENCY, Design, efficiency_of
from numpyro_ode.infer.inla.draws import Draws
from numpyro_ode.infer.inla.mixture import Mixture
from numpyro_ode.infer.latents import judge_latents
from numpyro_ode.infer.layout import Layout
from numpyro_ode.infer.search import Peak, Survey, warn_of_modes
from numpyro_ode.infer.warn import warn
from numpyro_ode.linalg import Structure
from numpyro_ode.sites.marginalize import coordinates

_WORST_DEFECT = 0.2
# Log ratios that all lie this close are an interpolant's error, which has no tail to fit.
_LEVEL = 0.5
_LEAST_EFFICIENCY = 0.5
_MOST_SKEWNESS = 1.0
_JUDGED_TOGETHER = 10


def judge_modes(layout: Layout, found: Survey) -> None:
    if found.stray:
        names = _along(layout, found.stray, found.stray.factor[:, found.stray.doubtful])
        if not found.modes:
            raise ValueError(
                f"The hyperparameters have no mode. Not identified: {names}. The density is flat "
                "that way, or keeps rising, or is not smooth. Add priors, or remove one of them."
            )
        warn(f"The mode may be a local one: a search went as high, and found none in {names}.")
    warn_of_modes(layout, found, "The integration may cover only one.")


def endless_error(layout: Layout, peak: Peak, farthest: np.ndarray) -> ValueError:
    names = _along(layout, peak, (farthest - peak.point.position)[:, None])
    return ValueError(
        f"The posterior doesn't fall away along {names}, and may be improper. Use a prior with a "
        "lighter tail, such as `fields.PCScale`."
    )


def _along(layout: Layout, peak: Peak, directions: np.ndarray) -> str:
    moves = np.linalg.norm(directions, axis=1) / np.linalg.norm(peak.factor, axis=1)
    return layout.describe(moves >= 0.5 * moves.max())


def judge_design(design: Design, method: str) -> dict[str, float]:
    log_ratios = design.log_ratios
    efficiency = efficiency_of(log_ratios)
    pareto_k = 0.0 if np.ptp(log_ratios) < _LEVEL else smoothed_weights(log_ratios).pareto_k
    if efficiency < (AMPLE_EFFICIENCY if pareto_k > 0.7 or method == "grid" else _LEAST_EFFICIENCY):
        remedy = 'Use `design="grid"` or' if method != "grid" and _is_few(design) else "Use"
        warn(
            "The approximation to the hyperparameters' posterior is poor (Pareto k "
            f"{pareto_k:.2f}, importance efficiency {efficiency:.0%}), so intervals and the log "
            f"evidence are unreliable. {remedy} `mcmc` on the marginal model."
        )
    if design.defect > _WORST_DEFECT:
        warn(
            "The grid doesn't resolve the hyperparameters' posterior, which has an edge, a spike "
            "or a narrow ridge. Use `mcmc` on the marginal model."
        )
    return {"log_evidence": design.log_evidence, "pareto_k": pareto_k, "efficiency": efficiency}


def _is_few(design: Design) -> bool:
    return len(design.points[0].position) <= 3


def judge_skewness(layout: coordinates.Layout, mixture: Mixture) -> dict[str, float]:
    sizes = mixture.weights @ np.abs(mixture.skewnesses)
    if sizes.max() > _MOST_SKEWNESS:
        warn(
            f"The posterior of {layout.describe(sizes > _MOST_SKEWNESS)} is too skewed (up to "
            f"{sizes.max():.1f}) for its correction, as when the data bound a vague prior on one "
            "side only. Tighten the prior, or use `mcmc` with `exact=True`."
        )
    return {"latent_skewness": float(sizes.max())}


def judge_draws(draws: Draws, structure: Structure) -> dict[str, float]:
    """Weights degenerate in any large field, so they are tempered to those of a few latents."""
    count, groups = draws.log_weights.shape
    if draws.redrawn:
        warn(f"The model has no density at {draws.redrawn} of {count} draws, which were redrawn.")
    widths = np.bincount(structure.groups) if groups > 1 else structure.dimension
    tempered = draws.log_weights * np.sqrt(np.minimum(1, _JUDGED_TOGETHER / widths))
    return judge_latents({"latent_log_weight": tempered[None]})
