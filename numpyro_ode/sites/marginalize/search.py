"""The search for the latents' mode."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from numpyro_ode import modes
from numpyro_ode.linalg import Constrained, Sparse
from numpyro_ode.linalg.operator import Factors, Vector
from numpyro_ode.modes.derivatives import frozen
from numpyro_ode.modes.generic import generic_vector
from numpyro_ode.modes.grouped import GroupedMode
from numpyro_ode.sites.marginalize.expansion import Integrand
from numpyro_ode.sites.marginalize.plan import Plan
from numpyro_ode.status import Status

# These are in posterior sds. The last Newton step is taken too, which squares its error.
_NEWTON_TOLERANCE = 1e-4
_UNPOLISHED_TOLERANCE = 1e-7
_SCORING_TOLERANCE = 1e-6
_KICK = 1e-2
_MOST_SCORING_STEPS = 30
# Up to this many, an exact Hessian costs less than the cheaper steps that could replace it.
_FEW_PROBES = 16


class Found(NamedTuple):
    mode: Vector
    status: Int[Array, " groups"]
    evaluations: Int[Array, " groups"]
    factors: Factors | None = None
    """Of the Hessian at `mode`, if the search has them."""


def find_mode(integrand: Integrand, x: Vector, fisher: bool, replay: int, max_steps: int) -> Found:
    """The mode has a derivative only if `replay` is positive: that of so many Newton steps."""
    fixed, structure = frozen(integrand), integrand.plan.structure
    # Exactly at a kink, autodiff can be wrong even for a smooth density: NumPyro's binomial has the
    # wrong slope at a logit of zero.
    x = frozen(x + 16 * jnp.finfo(x.dtype).eps * (1 + jnp.abs(x)))
    if isinstance(structure, Constrained):
        normals = structure.normals.astype(x.dtype)
        x = x - (normals @ x) @ normals

    # Where Hessians are dear, chord steps come so near the mode that its last one can be kept.
    base = structure.base if isinstance(structure, Constrained) else structure
    is_dear = isinstance(base, Sparse) or structure.n_probes > _FEW_PROBES
    is_dear &= not (replay or integrand.plan.grouping)
    keeps_factors = is_dear and not fisher and not jax.eval_shape(fixed.terms, x).statuses

    def newton(x: Vector, spent: Array | int) -> Found:
        tolerance = _UNPOLISHED_TOLERANCE if keeps_factors else _NEWTON_TOLERANCE
        found = modes.newton(
            partial((integrand if replay else fixed).evaluate, fisher=False),
            x,
            rtol=tolerance,
            atol=tolerance,
            max_steps=max_steps,
            replay=replay,
            gradient=fixed.gradient if is_dear else None,
        )
        if keeps_factors:
            return Found(found.x, found.status, found.evaluations, found.cholesky.factors)
        return Found(_polished(integrand.plan, found), found.status, spent + found.evaluations)

    if not fisher:
        return newton(x, 0)
    scoring_steps = min(max_steps, _MOST_SCORING_STEPS)
    if replay or structure.n_probes <= _FEW_PROBES:
        rough = _score(fixed, x, [_KICK], scoring_steps)
        return newton(rough.mode, rough.evaluations)
    scored = _score(fixed, x, [_KICK, _SCORING_TOLERANCE], scoring_steps)
    # Scoring is slow where the residuals are large, and Newton's method then finishes.
    finish = partial(newton, scored.mode, scored.evaluations)
    return lax.cond(jnp.any(scored.status), finish, lambda: scored)


def _score(integrand: Integrand, x: Vector, tolerances: list[float], max_steps: int) -> Found:
    """Fisher scoring to each tolerance in turn.

    It can't see a saddle but is repelled by one, so it gets a kick between the rounds.
    """

    def descend(start: Vector, tolerance: Any) -> tuple[Vector, Found]:
        evaluate = partial(integrand.evaluate, fisher=True)
        found = modes.newton(evaluate, start, rtol=tolerance, atol=tolerance, max_steps=max_steps)
        x = _polished(integrand.plan, found)
        kick = _KICK * found.cholesky.unwhiten(generic_vector(len(x), x.dtype))
        return x + jnp.where(jnp.isfinite(kick), kick, 0), Found(x, found.status, found.evaluations)

    _, rounds = lax.scan(descend, x, jnp.array(tolerances, x.dtype))
    return Found(rounds.mode[-1], rounds.status[-1], rounds.evaluations.sum(0, dtype=jnp.int32))


def _polished(plan: Plan, found: GroupedMode) -> Vector:
    is_ok = found.status == Status.OK
    return found.x + jnp.where(
        plan.structure.spread(is_ok) if plan.grouping else is_ok, found.step, 0
    )
