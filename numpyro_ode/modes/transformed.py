"""Bounds by reparametrisation, and a Gaussian seen through any map."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from numpyro_ode.modes.definite import positive_operator
from numpyro_ode.modes.estimate import exact_diagonal
from numpyro_ode.modes.gaussian import Laplace, as_floats
from numpyro_ode.modes.matrix_free import linearise

_LINKS: dict[str, tuple[Callable, Callable]] = {
    "exp": (jnp.exp, jnp.log),
    "softplus": (jax.nn.softplus, lambda x: x + jnp.log(-jnp.expm1(-x))),
}


class Bounds(eqx.Module):
    """A smooth increasing map from free values to those between `lower` and `upper`.

    Args:
        lower, upper: Each broadcasts against the values, as a pytree prefix. Either may be
            infinite in any entry.
        link: "exp" or "softplus", for entries with one bound. Two bounds take the logistic.
    """

    lower: PyTree = -np.inf
    upper: PyTree = np.inf
    link: str = eqx.field(static=True, default="exp")

    def __check_init__(self) -> None:
        if self.link not in _LINKS:
            raise ValueError(f'`link` must be "exp" or "softplus"; got {self.link!r}.')

    def __call__(self, free: PyTree) -> PyTree[Array]:
        return self._map(self._constrain, free)

    def inverse(self, bounded: PyTree) -> PyTree[Array]:
        """The free values; NaN outside the bounds."""
        return self._map(self._free, bounded)

    def _map(self, function: Callable, tree: PyTree) -> PyTree[Array]:
        def apply(x: Array, lower: Array, upper: Array) -> Array:
            traced = any(isinstance(bound, jax.core.Tracer) for bound in (lower, upper))
            if not traced and not np.all(np.asarray(lower) < np.asarray(upper)):
                raise ValueError(f"`lower` must be below `upper`; got {lower} and {upper}.")
            lower, upper = (jnp.broadcast_to(b, x.shape).astype(x.dtype) for b in (lower, upper))
            low, high = jnp.isfinite(lower), jnp.isfinite(upper)
            y = function(x, jnp.where(low, lower, 0), jnp.where(high, upper, 0), low, high)
            return y + jnp.where(lower < upper, 0, jnp.nan)

        tree = as_floats(tree)
        bounds = (jax.tree.broadcast(bound, tree) for bound in (self.lower, self.upper))
        return jax.tree.map(apply, tree, *bounds)

    # A branch that isn't taken gets a harmless input, or its overflow would spoil derivatives.
    def _constrain(self, u: Array, lower: Array, upper: Array, low: Array, high: Array) -> Array:
        gap = _LINKS[self.link][0](jnp.where(low == high, 0, jnp.where(low, u, -u)))
        width = upper - lower
        between = jnp.where(
            u < 0, lower + width * jax.nn.sigmoid(u), upper - width * jax.nn.sigmoid(-u)
        )
        return jnp.select([low & high, low, high], [between, lower + gap, upper - gap], u)

    def _free(self, x: Array, lower: Array, upper: Array, low: Array, high: Array) -> Array:
        above, below = jnp.where(low, x - lower, 1), jnp.where(high, upper - x, 1)
        unlink = _LINKS[self.link][1]
        choices = [jnp.log(above) - jnp.log(below), unlink(above), -unlink(below)]
        return jnp.select([low & high, low, high], choices, x)


class PushForward(eqx.Module):
    """The law of `transform(u)`, where u follows `posterior`.

    The transform may be `Bounds`, the map out of whitened coordinates, or a forecast. Draws are
    exact. The covariance is linearised, and so misleads within a few sds of a bound.
    """

    posterior: Laplace
    transform: Callable

    @property
    def centre(self) -> PyTree[Array]:
        """The image of the mode. Under `Bounds` it is each entry's median."""
        return self.transform(self.posterior.mode)

    @eqx.filter_jit
    def sample(self, key: PRNGKeyArray, n: int) -> PyTree[Float[Array, "n ..."]]:
        return jax.vmap(lambda u: self.transform(u))(self.posterior.sample(key, n))

    @eqx.filter_jit
    def covariance(self) -> lx.AbstractLinearOperator:
        """G S G^T lazily, where G is the transform's Jacobian at the mode."""
        posterior = self.posterior
        centre, _, jvp, vjp = linearise(
            lambda u: (self.transform(posterior.unravel(u)), None), posterior.flat_mode
        )
        return positive_operator(lambda w: jvp(posterior.definite.solve(vjp(w))), centre)

    @eqx.filter_jit
    def variances(self) -> PyTree[Array]:
        """The diagonal of `covariance`."""
        if isinstance(self.transform, Bounds):
            mode = self.posterior.mode
            _, slopes = jax.jvp(self.transform, (mode,), (jax.tree.map(jnp.ones_like, mode),))
            return jax.tree.map(lambda g, v: g**2 * v, slopes, self.posterior.variances())
        centre, unravel = ravel_pytree(self.centre)
        return unravel(exact_diagonal(self.covariance().mv, centre))
