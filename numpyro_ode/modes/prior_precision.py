"""The prior precision that maximises the evidence.

Let the log likelihood be quadratic about the mode, with curvature G and slope b at the prior mean.
Under a prior precision p, the log evidence exceeds that of an infinite precision by
(b^T (G + p I)^-1 b - log det(I + G / p)) / 2. This can have several peaks.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PyTree

from numpyro_ode.linalg import Symmetric, from_diagonal, from_matrix
from numpyro_ode.linalg.operator import Vector
from numpyro_ode.modes.derivatives import frozen, implicit_root
from numpyro_ode.modes.gaussian import Laplace
from numpyro_ode.modes.grouped import newton
from numpyro_ode.modes.solver import refuse_too_large

_GRID = 2049
_PEAKS = 4


class PriorPrecision(NamedTuple):
    value: Float[Array, ""]
    """Infinite if the data favour the prior mean over any spread about it."""
    gain: Float[Array, ""]
    """The rise in log evidence from the current precision."""


@eqx.filter_jit
def best_prior_precision(
    posterior: Laplace, current: Float[ArrayLike, ""], prior_mean: PyTree = 0.0
) -> PriorPrecision:
    """The global best p for a prior N(prior_mean, I / p), given the posterior at p = `current`.

    The mode moves with p, so the answer is exact for a linear model. For any other, refit and
    repeat. It is NaN if the likelihood's curvature has a negative eigenvalue.
    """
    x = posterior.flat_mode
    refuse_too_large(x.size, "Compare `log_evidence` over a few precisions.")
    current = jnp.asarray(current, x.dtype)
    mean = ravel_pytree(prior_mean)[0].astype(x.dtype)
    if mean.size not in (1, x.size):
        raise ValueError(f"`prior_mean` must have 1 or {x.size} entries; got {mean.size}.")
    curvature = from_matrix(posterior.precision.as_matrix()).shift(-current)
    likelihood = (curvature, posterior.precision.mv(x - mean))
    found, finite, valid = _search(*frozen((*likelihood, current)))
    # Eigenvectors have no derivative where eigenvalues repeat, so derivatives go by the matrix.
    log_best = implicit_root(
        jnp.where(finite, found, jnp.log(frozen(current))),
        likelihood,
        equation=jax.grad(_log_evidence),
        solve=lambda matvec, b, *_: b / matvec(jnp.ones_like(b)),
    )
    best, now = jax.vmap(_log_evidence, (0, None))(
        jnp.stack([log_best, jnp.log(current)]), likelihood
    )
    poison = jnp.where(valid, 1, jnp.nan)
    value = jnp.where(finite, jnp.exp(log_best), jnp.inf)
    return PriorPrecision(poison * value, poison * (jnp.where(finite, best, 0) - now))


def _log_evidence(log_precision: Array, likelihood: tuple[Symmetric, Vector]) -> Array:
    curvature, slope = likelihood
    cholesky = curvature.shift(jnp.exp(log_precision)).factor()
    return (slope @ cholesky.solve(slope) - cholesky.logdet() + slope.size * log_precision) / 2


def _search(curvature: Symmetric, slope: Vector, current: Array) -> tuple[Array, Array, Array]:
    """The best log precision; whether it beats infinity; and whether the problem is well posed."""
    eigenvalues, vectors = jnp.linalg.eigh(curvature.entries)
    eps = float(jnp.finfo(slope.dtype).eps)
    rounding = 16 * eps * slope.size**0.5 * (eigenvalues[-1] + current)
    seen = eigenvalues > rounding
    g, squares = jnp.where(seen, eigenvalues, 0), jnp.where(seen, (slope @ vectors) ** 2, 0)

    def loss(log_precisions: Vector) -> Vector:
        p = jnp.exp(log_precisions)[:, None]
        return jnp.sum(jnp.log1p(g / p) - squares / (g + p), axis=1) / 2

    def evaluate(t: Vector) -> tuple[Vector, Vector, Symmetric]:
        gradient, second = jax.jvp(jax.grad(lambda t: jnp.sum(loss(t))), (t,), (jnp.ones_like(t),))
        return loss(t), gradient, from_diagonal(second)

    # Each eigenvalue's term rises up to g^2 / (b^2 - g), and far above g it only fades.
    highest = jnp.log(g[-1] / eps**0.5)
    lowest = jnp.min(jnp.where(squares > g, 2 * jnp.log(g) - jnp.log(squares), highest - 1))
    grid = jnp.linspace(lowest - 1, highest, _GRID, dtype=slope.dtype)
    losses = loss(grid)
    is_peak = (losses[1:-1] <= losses[:-2]) & (losses[1:-1] < losses[2:])
    heights, where = lax.top_k(jnp.where(is_peak, -losses[1:-1], -jnp.inf), _PEAKS)
    peaks = newton(evaluate, grid[1 + jnp.where(jnp.isfinite(heights), where, where[0])])
    best = jnp.argmin(peaks.value)
    finite = jnp.isfinite(heights[0]) & (peaks.value[best] < 0)
    valid = (eigenvalues[0] >= -rounding) & jnp.all(jnp.isfinite(slope))
    return (peaks.x + peaks.step)[best], finite, valid & (~finite | (peaks.status[best] == 0))
