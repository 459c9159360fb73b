"""Every public name under `jit`, `vmap` and `grad`, in float32.

The model is x ~ N(0, 1) and 3 ~ N(a x, 1), in each of two coordinates. So the precision is
1 + a^2, and the mode is 3 a / (1 + a^2).
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_ode import linalg, modes

KEY = jax.random.key(0)
ZERO, Y = np.zeros(2, np.float32), np.full(2, 3, np.float32)


def residuals(x, a):
    return Y - a * x, x


def objective(x, a):
    return jnp.sum(jnp.stack(residuals(x, a)) ** 2) / 2


def mode(a):
    return 3 * a / (1 + a**2)


def posterior(a, matrix_free=False):
    return modes.gauss_newton(residuals, mode(a) + ZERO, a, matrix_free=matrix_free)


def grouped(a):
    def evaluate(x):
        return *jax.value_and_grad(objective)(x, a), linalg.from_diagonal(1 + a**2 + ZERO)

    return modes.newton(evaluate, jnp.asarray(ZERO), replay=1).x


def gauss_newton_cg(a, adjoint):
    return modes.minimise(residuals, ZERO, a, solver=modes.GaussNewtonCG(), adjoint=adjoint).value


def latent_gaussian(a, size):
    prior = np.eye(size, dtype=np.float32)
    return modes.LatentGaussian(lambda x, y: -((y - a * x) ** 2) / 2, 3.0, prior).mode().value


def spread(a, matrix_free):
    return jnp.mean((posterior(a, matrix_free).sample(KEY, 20_000) - mode(a)) ** 2)


def variance(a):
    return 1 / (1 + a**2)


def evidence(a):
    return 2 * jax.scipy.stats.norm.logpdf(3.0, 0, jnp.sqrt(1 + a**2))


def degrees(a, **probing):
    kernel = modes.averaging_kernel(posterior(a, bool(probing)), 1.0)
    return modes.degrees_of_freedom(kernel, **probing).value


CASES = {
    "Newton": (lambda a: modes.minimise(objective, ZERO, a).value, mode),
    "newton": (grouped, mode),
    "GaussNewtonCG": (lambda a: gauss_newton_cg(a, modes.Implicit()), mode),
    "KStep": (lambda a: gauss_newton_cg(a, modes.KStep(2)), mode),
    "LatentGaussian": (lambda a: latent_gaussian(a, 70), mode),
    "Assimilation": (
        lambda a: modes.Assimilation(lambda x, _: a * x, Y, ZERO, 1.0, 1.0).mode().value,
        mode,
    ),
    "dual_solve": (lambda a: modes.dual_solve(lambda v: a * v, lambda w: a * w, 1.0, 1.0, Y), mode),
    "variances": (lambda a: posterior(a).variances(), variance),
    "estimate_variances": (
        lambda a: posterior(a, True).estimate_variances(KEY, 4096).value,
        variance,
    ),
    "sample": (lambda a: spread(a, False), variance),
    "perturbation": (lambda a: spread(a, True), variance),
    "degrees_of_freedom": (degrees, lambda a: 2 - 2 * variance(a)),
    "hutchinson": (lambda a: degrees(a, key=KEY), lambda a: 2 - 2 * variance(a)),
    "information_content": (
        lambda a: modes.information_content(posterior(a, True), 1.0, key=KEY).value,
        lambda a: jnp.log1p(a**2),
    ),
    "log_evidence": (
        lambda a: modes.log_evidence(posterior(a), residuals(mode(a) + ZERO, a), 1.0, 1.0).value,
        evidence,
    ),
    "reduced_chi_squared": (
        lambda a: modes.reduced_chi_squared(residuals(mode(a) + ZERO, a), 2),
        lambda a: 9 * variance(a),
    ),
    "best_prior_precision": (
        lambda a: modes.best_prior_precision(posterior(a), 1.0).value,
        lambda a: a**2 / 8,
    ),
    "PushForward": (
        lambda a: modes.PushForward(posterior(a), modes.Bounds(0.0)).variances(),
        lambda a: jnp.exp(2 * mode(a)) * variance(a),
    ),
}
RANDOM = {"estimate_variances", "sample", "perturbation"}


@pytest.mark.parametrize("name", CASES)
def test_it_is_transformable_and_stays_in_float32(name):
    function, closed_form = CASES[name]

    def first(a):
        return function(a).ravel()[0]

    a = np.array([0.5, 2.0], np.float32)
    found = jax.jit(jax.vmap(jax.value_and_grad(first)))(a)
    assert found[0].dtype == np.float32
    expected = jax.jit(jax.vmap(jax.value_and_grad(closed_form)))(a)
    np.testing.assert_allclose(found, expected, rtol=0.06 if name in RANDOM else 1e-4)
