"""Warnings about a run's draws, which say what to try."""

import itertools
import math
from typing import TYPE_CHECKING

import numpy as np

from numpyro_ode.infer.layout import Layout
from numpyro_ode.infer.warn import warn
from numpyro_ode.words import in_words, label

if TYPE_CHECKING:
    from numpyro_ode.infer.mcmc.nuts import Draws

_MOST_DIAGNOSED = 64


def warn_of_sampling(
    layout: Layout,
    draws: "Draws",
    posterior: dict[str, np.ndarray],
    max_tree_depth: int,
    target_accept: float,
) -> None:
    from arviz_stats.base import array_stats

    chains, length = draws.lp.shape
    if diverged := int(draws.diverging.sum()):
        warn(
            f"{diverged} of {draws.lp.size} transitions diverged, so the draws may miss part of "
            f"the posterior. Try a `target_accept` above {target_accept}, or tighter priors. If "
            "the model has a latent field, integrate it out with `marginalize`."
        )
    if (saturated := np.mean(draws.n_steps >= 2**max_tree_depth - 1)) > 0.05:
        warn(
            f"{saturated:.0%} of the trajectories were cut short by `max_tree_depth`. Look for "
            "parameters that neither the data nor the priors pin down, or raise the limit."
        )
    if length < 8:
        warn("There are too few draws to tell whether the chains have converged.")
        return
    if (bfmi := np.min(array_stats.bfmi(draws.energy))) < 0.2:
        warn(
            f"The energy moves slowly (BFMI {bfmi:.2f}), so the tails may be unexplored. This is "
            "typical of a centred hierarchical model: non-centre it, or use `marginalize`."
        )

    names, values = _suspects(layout, posterior, draws.lp)
    if not len(names):
        warn("The chains never moved. Check that the density is smooth where they started.")
        return
    half = length // 2
    halves = values if chains > 1 else values[..., : 2 * half].reshape(-1, 2, half)
    with np.errstate(all="ignore"):
        r_hat = np.nan_to_num(array_stats.rhat(halves), nan=np.inf, posinf=np.inf)
        ess = np.minimum(array_stats.ess(values), array_stats.ess(values, method="tail", prob=0.05))
    if r_hat.max() > 1.01:
        worst = np.argsort(-r_hat)[: np.sum(r_hat > 1.01)]
        warn(
            f"The chains disagree: R-hat is up to {r_hat.max():.3f}, in {in_words(names[worst])}. "
            "If it is near 1.01, take more `draws`. Otherwise look for several modes or a funnel."
        )
    if ess.min() < (wanted := 100 * min(chains, 4)):
        worst = np.argsort(ess)[: np.sum(ess < wanted)]
        warn(
            f"The effective sample size is as low as {ess.min():.0f}, in {in_words(names[worst])}. "
            f"For reliable intervals take about {math.ceil(wanted / ess.min())} times the `draws`."
        )


def _suspects(
    layout: Layout, posterior: dict[str, np.ndarray], lp: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The names and draws of the unknowns to diagnose. Ranks are slow, so there are few."""
    sites = {name: posterior[name] for name in layout.shapes if name in posterior}
    if len(sites) < len(layout.shapes):
        sites["the log density"] = lp
    columns = [
        (label(name, index), values[:, :, *index])
        for name, values in sites.items()
        for index in np.ndindex(values.shape[2:])
    ]
    slabs = itertools.batched((values for _, values in columns), _MOST_DIAGNOSED)
    suspicion = np.concatenate([_suspicion(np.array(slab)) for slab in slabs])
    # A constraint can fix an entry, as in a Cholesky factor.
    worst = [columns[i] for i in np.argsort(-suspicion)[:_MOST_DIAGNOSED] if suspicion[i] >= 0]
    return np.array([name for name, _ in worst]), np.array([values for _, values in worst])


def _suspicion(values: np.ndarray) -> np.ndarray:
    """The share of the variance, of the values or of their sizes, that lies between batches."""
    count, chains, length = values.shape
    values = values[..., : length // 8 * 8]
    shares = []
    for series in (values, np.abs(values - values.mean(axis=(1, 2), keepdims=True))):
        means = series.reshape(count, chains * 8, -1).mean(axis=-1)
        with np.errstate(all="ignore"):
            shares.append(means.var(axis=1) / series.var(axis=(1, 2)))
    return np.where(np.ptp(values, axis=(1, 2)) > 0, np.fmax(*shares), -1)
