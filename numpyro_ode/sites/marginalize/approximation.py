"""Laplace's approximation to the integral, and its derivative."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from numpyro_ode import modes
from numpyro_ode.linalg import Cholesky, Constrained
from numpyro_ode.linalg.operator import Factors, Vector
from numpyro_ode.modes.derivatives import frozen, implicit_root
from numpyro_ode.sites.marginalize.expansion import Expansion, Integrand, Report
from numpyro_ode.sites.marginalize.quadrature import log_correction
from numpyro_ode.sites.marginalize.terms import LOG_ROOT_TAU, total
from numpyro_ode.status import Status

# In posterior sds. The step from there is taken too, which squares the error.
_TOLERANCE = 1e-4
# Fisher scoring converges only linearly, so Newton's method takes over from here.
_HANDOVER = 0.03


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
    x, status, evaluations = _search(options, integrand, frozen(start))
    at_mode = _expand if options.replay else _expand_at_mode
    (mode, expansion), (factors, report) = at_mode(x, integrand, fisher=options.fisher)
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


def _search(options: Options, integrand: Integrand, x: Vector) -> tuple[Vector, Array, Array]:
    """The mode, with the status and the number of evaluations of each group."""
    fixed, plan = frozen(integrand), integrand.plan
    newton = partial(modes.newton, rtol=_TOLERANCE, max_steps=options.max_steps)

    def last_point(found: Any) -> Vector:
        is_ok = found.status == Status.OK
        return found.x + jnp.where(
            plan.structure.spread(is_ok) if plan.grouping else is_ok, found.step, 0
        )

    # Exactly at a kink, autodiff can be wrong even for a smooth density: NumPyro's binomial has the
    # wrong slope at a logit of zero.
    x = x + 16 * jnp.finfo(x.dtype).eps * (1 + jnp.abs(x))
    if isinstance(plan.structure, Constrained):
        normals = plan.structure.normals.astype(x.dtype)
        x = x - (normals @ x) @ normals
    evaluations = jnp.int32(0)
    if options.fisher:
        scored = newton(partial(fixed.evaluate, fisher=True), x, atol=_HANDOVER)
        x, evaluations = last_point(scored), scored.evaluations
    evaluate = partial((integrand if options.replay else fixed).evaluate, fisher=False)
    found = newton(evaluate, x, atol=_TOLERANCE, replay=options.replay)
    return last_point(found), found.status, evaluations + found.evaluations


type _Expanded = tuple[tuple[Vector, Expansion], tuple[Factors, Report]]


def _expand(x: Vector, integrand: Integrand, *, fisher: bool) -> _Expanded:
    expansion, report = integrand.expand(x, fisher)
    return (x, expansion), (expansion.curvature.factor().factors, report)


@eqx.filter_custom_jvp
def _expand_at_mode(x: Vector, integrand: Integrand, *, fisher: bool) -> _Expanded:
    """`_expand`, where `x` moves with the integrand so as to remain its mode."""
    return _expand(x, integrand, fisher=fisher)


@_expand_at_mode.def_jvp
def _expand_at_mode_jvp(primals: tuple, tangents: tuple, *, fisher: bool) -> tuple:
    """One linearisation gives both the mode's change and the expansion's.

    So an ODE inside is solved once, to third order, and the rest is algebra.
    """
    (x, integrand), change = primals, tangents[1]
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
    cholesky = expansion.curvature.factor()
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
