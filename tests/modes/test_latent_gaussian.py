from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
from scipy import optimize, stats

from numpyro_ode import Status, modes


def poisson(f, count):
    return count * f - jnp.exp(f) - jax.scipy.special.gammaln(count + 1)


def squared_exponential(size, length):
    where = np.linspace(0, 1, size)
    return jnp.exp(-((where[:, None] - where) ** 2) / (2 * length**2))


def test_a_large_count_is_reached_without_overflow():
    model = modes.LatentGaussian(poisson, jnp.array([183.0]), jnp.array([[6.25]]), 0.5)
    found = optx.minimise(model.objective, modes.LatentGaussianNewton(), jnp.zeros(1), model)
    assert model.latents(found.value)[0] - 0.5 == pytest.approx(4.705364, abs=1e-6)
    assert model.log_marginal(found.value) == pytest.approx(-8.816337, abs=1e-6)


@partial(jax.jit, static_argnums=0)
def regression(size, length, noise, nugget):
    """Ours and the closed form: the mode, and the gradients of its sum and of the evidence."""
    y = jnp.sin(7 * jnp.linspace(0, 1, size)) + noise * jnp.cos(1e3 * jnp.arange(size))

    def ours(length, nugget):
        k = squared_exponential(size, length) + nugget * jnp.eye(size)
        model = modes.LatentGaussian(lambda f, y: jax.scipy.stats.norm.logpdf(y, f, noise), y, k)
        mode = model.mode()
        return jnp.array([mode.value @ y, model.log_marginal(mode.aux)]), mode.value

    def closed_form(length, nugget):
        k = squared_exponential(size, length) + nugget * jnp.eye(size)
        predictive = k + noise**2 * jnp.eye(size)
        explained = -(noise**2) * jnp.linalg.solve(predictive, y)
        evidence = jax.scipy.stats.multivariate_normal.logpdf(y, 0 * y, predictive)
        return jnp.array([explained @ y, evidence]), y + explained

    return [jax.jacrev(f, (0, 1), has_aux=True)(length, nugget) for f in (ours, closed_form)]


# The sizes fall on both sides of the switch to iteration; the shortest length defeats iteration.
@pytest.mark.parametrize("size", [20, 100])
@pytest.mark.parametrize(("length", "noise"), [(0.2, 0.3), (0.2, 0.01), (0.02, 0.01), (5.0, 0.1)])
def test_a_singular_covariance_gives_the_closed_form_and_its_gradient(size, length, noise):
    (slopes, mode), (expected_slopes, expected) = regression(size, length, noise, 0.0)
    np.testing.assert_allclose(mode, expected, atol=1e-8)
    np.testing.assert_allclose(slopes, expected_slopes, rtol=1e-4)


@pytest.mark.parametrize("size", [12, 70])
def test_student_t_with_outliers_matches_scipy_and_the_dense_laplace(size):
    y = np.sin(np.linspace(0, 4, size))
    y[[3, 8]] += [3, -4]
    k = np.asarray(squared_exponential(size, 0.3)) + 0.01 * np.eye(size)
    root = np.linalg.cholesky(k)

    def student(f, y):
        return jax.scipy.stats.t.logpdf(y, 3, f, 0.2)

    @jax.jit
    def fit(y):
        model = modes.LatentGaussian(student, y, k)
        mode = model.mode()
        extras = model.log_marginal(mode.aux), model.posterior_covariance(mode.aux)
        return mode.value, (mode.value, *extras)

    def objective(z):
        e = root @ z - y
        return z @ z / 2 - stats.t.logpdf(e, 3, 0, 0.2).sum(), z + 4 * e / (0.12 + e**2) @ root

    best = optimize.minimize(objective, np.zeros(size), jac=True, tol=1e-10)
    response, (mode, log_marginal, covariance) = jax.jacfwd(fit, has_aux=True)(y)
    np.testing.assert_allclose(mode, root @ best.x, atol=1e-6)
    e = np.asarray(mode) - y
    w = 4 * (0.12 - e**2) / (0.12 + e**2) ** 2
    assert w.min() < 0
    logdet = np.linalg.slogdet(np.eye(size) + k * w)[1]
    assert log_marginal == pytest.approx(-best.fun - logdet / 2)
    expected = np.linalg.inv(np.linalg.inv(k) + np.diag(w))
    np.testing.assert_allclose(covariance, expected, atol=1e-9)
    np.testing.assert_allclose(response, expected * w, atol=1e-8)


def test_it_leaves_a_saddle_and_one_step_gives_the_exact_derivative():
    def latent(y):
        model = modes.LatentGaussian(lambda f, y: -((y - f**2) ** 2) / 2, y, jnp.eye(1))
        return jnp.abs(model.mode(adjoint=modes.OneStep()).value[0])

    found = jax.jit(jax.value_and_grad(latent))(4.0)
    np.testing.assert_allclose(found, [1.870829, 0.267261], atol=1e-6)


def test_another_objective_or_malformed_data_is_not_solved():
    model = modes.LatentGaussian(poisson, 3.0, jnp.eye(2))
    other = modes.minimise(
        lambda a, _: a @ a, jnp.zeros(2), model, solver=modes.LatentGaussianNewton()
    )
    assert other.status == Status.NOT_FINITE
    with pytest.raises(ValueError, match="leading axis of 2"):
        modes.LatentGaussian(poisson, jnp.ones(3), jnp.eye(2))
    with pytest.raises(ValueError, match="square"):
        modes.LatentGaussian(poisson, 1.0, jnp.ones(2))
