"""What the data have told us, and how well they are fitted.

See Rodgers (2000), Inverse Methods for Atmospheric Sounding, chapter 2. Each `prior_cov` is the
prior covariance of the posterior's own coordinates: 1 if they are whitened. With a `key`, a
matrix-free quantity is estimated from random probes; without one, it is exact.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree
from matfree import stochtrace

from numpyro_ode.linalg.operator import Vector
from numpyro_ode.modes.definite import Definite, MatrixLike, as_operator, zeros_of
from numpyro_ode.modes.estimate import Estimate, exact_diagonal, probe, signs
from numpyro_ode.modes.gaussian import Laplace, as_floats


@eqx.filter_jit
def averaging_kernel(posterior: Laplace, prior_cov: MatrixLike) -> lx.AbstractLinearOperator:
    """A = I - S prior_cov^-1, lazily: the response of the mode to the true state.

    `A.mv(v)` is the response to a change `v`, `A.T.mv(e)` is the row for a unit vector `e`, and
    `A.as_matrix()` forms it all.
    """
    prior = Definite(as_operator(prior_cov, posterior.flat_mode, "prior_cov"))
    return lx.FunctionLinearOperator(
        lambda v: v - posterior.definite.solve(prior.solve(v)), posterior.precision.in_structure()
    )


@eqx.filter_jit
def degrees_of_freedom(
    kernel: lx.AbstractLinearOperator, *, key: PRNGKeyArray | None = None, num_probes: int = 32
) -> Estimate:
    """The trace of an averaging kernel: from one solve for each unknown, or for each probe."""
    like = zeros_of(kernel.in_structure())
    if key is None:
        return Estimate.exact(jnp.sum(exact_diagonal(kernel.mv, like)))
    return probe(stochtrace.monte_carlo_trace(), kernel.mv, signs(key, like, num_probes))


@eqx.filter_jit
def information_content(
    posterior: Laplace,
    prior_cov: MatrixLike,
    *,
    key: PRNGKeyArray | None = None,
    num_probes: int = 32,
    depth: int = 64,
) -> Estimate:
    """The fall in entropy from prior to posterior, in nats: -log det(I - A) / 2."""
    prior = Definite(as_operator(prior_cov, posterior.flat_mode, "prior_cov"))
    return _half_logdet([posterior.definite, prior], key, num_probes, depth)


@eqx.filter_jit
def log_evidence(
    posterior: Laplace,
    residuals: PyTree[Array],
    prior_cov: MatrixLike,
    obs_cov: MatrixLike,
    *,
    key: PRNGKeyArray | None = None,
    num_probes: int = 32,
    depth: int = 64,
) -> Estimate:
    """log p(observations), with every constant; exact for a linear model.

    Args:
        residuals: The whitened residuals at the mode: one for each observation, and one for each
            unknown's prior.
        obs_cov: The covariance by which the observations were whitened.
    """
    x, flat = posterior.flat_mode, _flat(residuals)
    count = flat.size - x.size
    if count < 1:
        raise ValueError(
            f"`residuals` must hold the observations' and the prior's {x.size}; got {flat.size}."
        )
    prior = Definite(as_operator(prior_cov, x, "prior_cov"))
    noise = Definite(as_operator(obs_cov, jnp.zeros(count, x.dtype), "obs_cov"))
    volume = _half_logdet([posterior.definite, prior, noise], key, num_probes, depth)
    misfit = (flat @ flat + count * float(np.log(2 * np.pi))) / 2
    return Estimate(-misfit - volume.value, volume.stderr)


def reduced_chi_squared(residuals: PyTree[Array], fitted: Float[ArrayLike, ""]) -> Float[Array, ""]:
    """The squared whitened residuals at the mode, over their number less `fitted`.

    It is 1 on average if the model is right. `fitted` is the number of unknowns if `residuals`
    are all that were minimised, and the degrees of freedom if they are the observations' alone.
    """
    flat = _flat(residuals)
    left = flat.size - jnp.asarray(fitted, flat.dtype)
    return flat @ flat / jnp.where(left > 0, left, jnp.nan)


def _flat(tree: PyTree) -> Vector:
    return ravel_pytree(as_floats(tree))[0]


def _half_logdet(
    matrices: list[Definite], key: PRNGKeyArray | None, num_probes: int, depth: int
) -> Estimate:
    parts = [
        matrix.logdet(None if key is None else jax.random.fold_in(key, i), num_probes, depth)
        for i, matrix in enumerate(matrices)
    ]
    values, errors = map(jnp.stack, zip(*parts, strict=True))
    return Estimate(jnp.sum(values) / 2, jnp.linalg.norm(jax.lax.stop_gradient(errors)) / 2)
