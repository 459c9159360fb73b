"""The energy, which is minus the log integrand, to second order about a point."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from numpyro_ode import mesh
from numpyro_ode.linalg import Dense, Symmetric
from numpyro_ode.linalg.operator import Vector
from numpyro_ode.modes.derivatives import frozen
from numpyro_ode.modes.generic import generic_vector
from numpyro_ode.sites.marginalize.function import Function
from numpyro_ode.sites.marginalize.plan import Plan
from numpyro_ode.sites.marginalize.terms import LogTerms, Terms, total

# The curvature's product with a vector, and each term's derivative along it.
type _Push = Callable[[Vector], tuple[Vector, LogTerms]]


class Expansion(NamedTuple):
    logs: LogTerms
    gradient: Vector
    curvature: Symmetric


class Report(NamedTuple):
    statuses: dict[str, Int[Array, "..."]]
    """Of the guards inside the integrand."""
    is_wrong: Bool[Array, ""]
    """Whether the plan missed a dependence."""


class Integrand(eqx.Module):
    """The model's terms as a function of the latents, with everything else fixed."""

    terms: Function
    plan: Plan = eqx.field(static=True)

    def logs(self, x: Vector) -> LogTerms:
        return self.terms(x).logs

    def by_group(self, logs: LogTerms) -> Float[Array, "*groups"]:
        """The sum for each group; or, if there are none, the total."""
        return self.plan.grouping.sum(logs) if self.plan.grouping else total(logs)

    def gradient(self, x: Vector) -> Vector:
        return jax.grad(lambda x: -total(self.logs(x)))(x)

    def evaluate(self, x: Vector, fisher: bool) -> tuple[Array, Vector, Symmetric]:
        """What Newton's method needs."""
        (logs, gradient, curvature), _, _ = self._expand(x, fisher)
        return -self.by_group(logs), gradient, curvature

    def expand(self, x: Vector, fisher: bool) -> tuple[Expansion, Report]:
        expansion, statuses, push = self._expand(x, fisher)
        return expansion, Report(statuses, self._audit(*frozen((expansion, push)), bool(statuses)))

    def _expand(self, x: Vector, fisher: bool) -> tuple[Expansion, dict, _Push]:
        terms, gradient, push = self._fisher(x) if fisher else self._exact(x)
        structure, elements = self.plan.structure, self.plan.elements
        if elements and not fisher:
            curvature = Symmetric(structure, elements.entries(self.logs, x))
        else:
            curvature = structure.assemble(lambda v: push(v)[0], x.dtype)
        curvature = mesh.split(curvature) if self.plan.grouping else curvature
        return Expansion(terms.logs, gradient, curvature), terms.statuses, push

    def _exact(self, x: Vector) -> tuple[Terms, Vector, _Push]:
        """One linearisation serves every product, so an ODE inside is solved once."""

        def energy(x: Vector) -> tuple[Array, Terms]:
            terms = self.terms(x)
            return -total(terms.logs), terms

        def slopes(x: Vector) -> tuple[tuple[Vector, LogTerms], Terms]:
            gradient, terms = jax.grad(energy, has_aux=True)(x)
            return (gradient, terms.logs), terms

        (gradient, _), push, terms = jax.linearize(slopes, x, has_aux=True)
        return terms, gradient, push

    def _fisher(self, x: Vector) -> tuple[Terms, Vector, _Push]:
        """A likelihood with a known information needs only its parameters' first derivatives."""

        def outputs(x: Vector) -> tuple[tuple[LogTerms, list], Terms]:
            terms = self.terms(x)
            known = [part for parts in terms.information.values() for part in parts]
            return (terms.logs, [part.parameter for part in known]), terms

        (logs, _), forward, terms = jax.linearize(outputs, x, has_aux=True)
        weights = [part.weight for parts in terms.information.values() for part in parts]
        ones = jax.tree.map(jnp.ones_like, logs)
        (slope,) = jax.linear_transpose(lambda v: forward(v)[0], x)(ones)

        def others(x: Vector) -> Array:
            return -total({k: v for k, v in self.logs(x).items() if k not in terms.information})

        _, exact = jax.linearize(jax.grad(Function.trace(others, x)), x)
        return terms, -slope, jax.tree_util.Partial(_fisher_product, forward, exact, weights)

    def _audit(self, expansion: Expansion, push: _Push, has_solves: bool) -> Bool[Array, ""]:
        """Compare the assembled curvature, and the sums by group, with one product more."""
        structure, grouping = self.plan.structure, self.plan.grouping
        _, gradient, curvature = expansion
        diagonal = jnp.abs(curvature.diagonal())
        # Adaptive solves make the products linear only to within their own tolerance.
        tolerance = max(1e-3 if has_solves else 1e-6, 1e4 * float(jnp.finfo(gradient.dtype).eps))
        wrong = [jnp.zeros((), bool)]
        if self.plan.idle.any():
            wrong.append((jnp.abs(diagonal - 1) > tolerance) & self.plan.idle)
        if not isinstance(structure, Dense):
            # In posterior sds, so that no entry hides behind its units.
            scale = jnp.where(diagonal > 0, jax.lax.rsqrt(diagonal), 1)
            probe = generic_vector(len(gradient), gradient.dtype) * scale
            product, slopes = push(probe)
            size = jax.tree.map(jnp.abs, curvature).mv(jnp.abs(probe))
            wrong.append(jnp.abs(product - curvature.mv(probe)) > tolerance * size)
            if grouping:
                sizes = jax.tree.map(jnp.abs, slopes)
                excess = grouping.sum(slopes) + structure.sum_groups(gradient * probe)
                wrong.append(jnp.abs(excess) > tolerance * (1 + grouping.sum(sizes)))
                wrong.append(grouping.sum_outside(sizes) > tolerance)
        return jnp.any(jnp.concatenate([jnp.ravel(flags) for flags in wrong]))


def _fisher_product(
    forward: Callable, exact: Callable, weights: list[Array], v: Vector
) -> tuple[Vector, LogTerms]:
    slopes, changes = forward(v)
    weighted = [(w * c).astype(c.dtype) for w, c in zip(weights, changes, strict=True)]
    (product,) = jax.linear_transpose(lambda v: forward(v)[1], v)(weighted)
    return product + exact(v), slopes
