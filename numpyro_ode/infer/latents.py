"""Bringing back the latents that `marginalize` integrated out, from their Gaussian at each draw."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, Float
from numpyro import handlers

from numpyro_ode.infer.importance import FEWEST_DRAWS, smoothed_weights
from numpyro_ode.infer.warn import warn
from numpyro_ode.sites.marginalize import Conditional, conditional_of

NOISE = "standardised latents"
_LEAST_EFFICIENCY = 0.2


class Placement(NamedTuple):
    """Latents lie at their mode, plus `noise` times a draw, plus `shift` times their own sds."""

    noise: Any = 1.0
    shift: Any = 0.0


def place_latents(
    conditional: Conditional, noise: Float[Array, " size"], placement: Placement
) -> tuple[dict[str, Array], dict[str, Array]]:
    """The latents' unconstrained values, and what the result keeps about each independent group."""
    cholesky, mode = conditional.cholesky, conditional.mode
    flat, log_q = conditional.draw(placement.noise * noise)
    flat += jax.lax.cond(
        placement.shift != 0,
        lambda: placement.shift * jnp.sqrt(cholesky.variances()),
        lambda: jnp.zeros_like(mode),
    )
    stats = {"inner_evaluations": jnp.max(conditional.evaluations)}
    if conditional.log_marginals is None:
        log_weight = (conditional.log_joint(flat) - log_q - conditional.log_marginal)[None]
    else:
        offset = flat - mode
        squares = offset * cholesky.matrix.mv(offset) + np.log(2 * np.pi)
        log_q = (cholesky.logdets() - cholesky.matrix.structure.sum_groups(squares)) / 2
        log_weight = conditional.log_joints(flat) - log_q - conditional.log_marginals
        stats["log_marginals"] = conditional.log_marginals
    return conditional.unravel(flat), stats | {"latent_log_weight": log_weight}


def with_latents(marginal: Callable[[], Any]) -> None:
    """The original model exactly, over the kept sites and the latents' standardised residuals."""
    conditional = conditional_of(handlers.trace(marginal).get_trace())
    assert conditional is not None
    noise = numpyro.sample(NOISE, dist.Normal().expand(conditional.mode.shape).to_event(1))
    flat, log_q = conditional.draw(noise)
    log_weight = conditional.log_joint(flat) - log_q - conditional.log_marginal
    numpyro.factor("latent log weight", jnp.where(jnp.isnan(log_weight), -jnp.inf, log_weight))


def judge_latents(stats: Mapping[str, np.ndarray]) -> dict[str, float]:
    """How well the Gaussian suits the latents, in a group that is worse than nine in ten."""
    if "latent_log_weight" not in stats:
        return {}
    log_weights = np.concatenate(stats["latent_log_weight"])
    if len(log_weights) < FEWEST_DRAWS:
        return {}
    weights = np.exp(log_weights - log_weights.max(axis=0))
    efficiencies = weights.mean(axis=0) ** 2 / np.mean(weights**2, axis=0)
    group = np.argsort(efficiencies)[len(efficiencies) // 10]
    weights = smoothed_weights(log_weights[:, group])
    efficiency = 1 / np.sum(np.exp(2 * weights.log_weights)) / len(log_weights)
    if efficiency < _LEAST_EFFICIENCY:
        warn(
            "The Gaussian is a poor fit to the marginalised sites: its draws have an importance "
            f"efficiency of {efficiency:.0%}, and a Pareto k of {weights.pareto_k:.2f}. Their "
            "draws, and perhaps the marginal density, are off. Use `mcmc` with `exact=True`."
        )
    return {"latent_efficiency": float(efficiency), "latent_pareto_k": weights.pareto_k}
