"""Laplace's approximation to the integral, and its derivative."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from numpyro_ode.linalg import Cholesky
from numpyro_ode.linalg.operator import Factors, Vector
from numpyro_ode.modes.derivatives import implicit_root
from numpyro_ode.sites.marginalize.expansion import Expansion, Integrand, Report
from numpyro_ode.sites.marginalize.quadrature import log_correction
from numpyro_ode.sites.marginalize.search import find_mode
from numpyro_ode.sites.marginalize.terms import LOG_ROOT_TAU, total
from numpyro_ode.status import Status


@dataclass(frozen=True)
class Options:
    fisher: bool
    replay: int
    """How many steps of the search are differentiated; zero for the implicit adjoint."""
    nodes: int
    max_steps: int


class Approximation(NamedTuple):
    mode: Vector
    cholesky: Cholesky
    log_marginal: Float[Array, ""]
    log_marginals: Float[Array, " groups"] | None
    status: Int[Array, " groups"]
    evaluations: Int[Array, " groups"]
    statuses: dict[str, Int[Array, "..."]]


@partial(jax.jit, static_argnums=0)
def approximate(options: Options, integrand: Integrand, start: Vector) -> Approximation:
    """The marginal is NaN where `status` isn't OK."""
    integrand = Integrand(integrand.terms.hoisted(), integrand.plan)
    structure, grouping = integrand.plan.structure, integrand.plan.grouping
    x, status, evaluations, factors = find_mode(
        integrand, start, options.fisher, options.replay, options.max_steps
    )
    at_mode = _expand if options.replay else _expand_at_mode
    (mode, expansion), (factors, report) = at_mode(x, integrand, factors, fisher=options.fisher)
    cholesky = Cholesky(expansion.curvature, factors)

    log_volume = -cholesky.logdets() / 2
    is_positive = cholesky.positive if grouping else jnp.all(cholesky.positive)
    if not grouping:
        log_volume = jnp.sum(log_volume, keepdims=True)
    log_peak = integrand.by_group(expansion.logs)
    if options.nodes > 1:
        log_volume += log_correction(integrand, mode, cholesky, log_peak, options.nodes)
    for happened, outcome in [
        (~is_positive, Status.NOT_A_MINIMUM),
        (~jnp.isfinite(log_peak + log_volume), Status.NOT_FINITE),
    ]:
        status = jnp.where(happened & (status == Status.OK), outcome.value, status)
    # A likelihood can swallow a failed solve's NaN, and then no group can be singled out.
    solves_failed = jnp.array([jnp.any(inner != Status.OK) for inner in report.statuses.values()])
    unnoticed = jnp.any(solves_failed) & jnp.all(status == Status.OK)
    status = jnp.where(unnoticed, Status.NOT_FINITE.value, status)
    status = jnp.where(report.is_wrong, Status.WRONG_STRUCTURE.value, status)

    is_ok = status == Status.OK
    log_marginal = total(expansion.logs) + log_volume.sum() + structure.dimension * LOG_ROOT_TAU
    log_marginals = None
    if grouping:
        widths = structure.sum_groups(jnp.ones_like(x))
        log_marginals = jnp.where(is_ok, log_peak + log_volume + widths * LOG_ROOT_TAU, jnp.nan)
    log_marginal = jnp.where(jnp.all(is_ok), log_marginal, jnp.nan)
    return Approximation(
        mode, cholesky, log_marginal, log_marginals, status, evaluations, report.statuses
    )


type _Expanded = tuple[tuple[Vector, Expansion], tuple[Factors, Report]]


def _factorised(expansion: Expansion, factors: Factors | None) -> Cholesky:
    return (
        expansion.curvature.factor() if factors is None else Cholesky(expansion.curvature, factors)
    )


def _expand(x: Vector, integrand: Integrand, factors: Factors | None, *, fisher: bool) -> _Expanded:
    expansion, report = integrand.expand(x, fisher)
    return (x, expansion), (_factorised(expansion, factors).factors, report)


@eqx.filter_custom_jvp
def _expand_at_mode(
    x: Vector, integrand: Integrand, factors: Factors | None, *, fisher: bool
) -> _Expanded:
    """`_expand`, where `x` moves with the integrand so as to remain its mode."""
    return _expand(x, integrand, factors, fisher=fisher)


@_expand_at_mode.def_jvp
def _expand_at_mode_jvp(primals: tuple, tangents: tuple, *, fisher: bool) -> tuple:
    """One linearisation gives both the mode's change and the expansion's.

    So an ODE inside is solved once, to third order, and the rest is algebra.
    """
    (x, integrand, factors), change = primals, tangents[1]
    structure = integrand.plan.structure

    def solve(hessian: Any, b: Vector, *_: Any) -> Vector:
        return structure.assemble(hessian, b.dtype).factor().solve(b)

    # This matters only when the rule is itself differentiated.
    x = implicit_root(x, integrand, equation=lambda x, f: f.gradient(x), solve=solve)
    is_moving = jax.tree.map(lambda t: t is not None, change, is_leaf=lambda t: t is None)
    moving, fixed = eqx.partition(integrand, is_moving)
    expansion, push, report = jax.linearize(
        lambda x, moving: eqx.combine(moving, fixed).expand(x, fisher), x, moving, has_aux=True
    )
    cholesky = _factorised(expansion, factors)
    forcing = push(jnp.zeros_like(x), change).gradient
    if fisher:
        still = jax.tree.map(jnp.zeros_like, moving)
        shift = -solve(lambda v: push(v, still).gradient, forcing)
    else:
        shift = -cholesky.solve(forcing)
    constant = cholesky.factors, report
    return ((x, expansion), constant), (
        (shift, push(shift, change)),
        jax.tree.map(lambda _: None, constant),
    )
