import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest

from numpyro_ode import linalg, modes

KEY = jax.random.key(0)


def function_operator(matvec, size):
    return lx.FunctionLinearOperator(matvec, jax.ShapeDtypeStruct((size,), jnp.float64))


@pytest.fixture(scope="module", params=["dense", "matrix-free", "no root"])
def posterior(request, linear):
    if request.param == "no root":
        precision = jnp.linalg.inv(linear.covariance)
        return modes.Laplace(linear.mode, function_operator(lambda v: precision @ v, 12))
    free = request.param == "matrix-free"
    return modes.gauss_newton(linear.residuals, linear.mode, linear.y, matrix_free=free)


def test_exact_quantities_match_the_linear_gaussian_formulas(posterior, linear):
    np.testing.assert_allclose(posterior.covariance().as_matrix(), linear.covariance, atol=1e-9)
    np.testing.assert_allclose(posterior.variances(), np.diag(linear.covariance))
    assert posterior.logdet_precision() == pytest.approx(-np.linalg.slogdet(linear.covariance)[1])


def test_sample_covariance_is_within_its_wishart_bound(posterior, linear):
    n, s = 4000, linear.covariance
    offsets = np.asarray(posterior.sample(KEY, n)) - linear.mode
    # Each entry's sd is sqrt((s_ij^2 + s_ii s_jj) / n); 78 entries stay within 4.5 of them.
    sd = np.sqrt((s**2 + np.outer(np.diag(s), np.diag(s))) / n)
    assert np.all(np.abs(offsets.T @ offsets / n - s) < 4.5 * sd)


def test_probed_quantities_are_within_four_standard_errors(posterior, linear):
    variances = posterior.estimate_variances(KEY, 256)
    error = np.abs(variances.value - np.diag(linear.covariance))
    assert np.all(error <= 4 * variances.stderr + 1e-10)
    assert np.all(variances.stderr < 0.2 * np.diag(linear.covariance))
    logdet = posterior.estimate_logdet_precision(KEY, 256)
    assert abs(logdet.value + np.linalg.slogdet(linear.covariance)[1]) <= 4 * logdet.stderr + 1e-10
    assert logdet.stderr < 1


def test_lanczos_survives_an_exhausted_krylov_space_and_has_derivatives():
    def logdet(a):
        weights = jnp.where(jnp.arange(64) < 16, a, 1.0)
        gaussian = modes.Laplace(jnp.zeros(64), function_operator(lambda v: weights * v, 64))
        return gaussian.estimate_logdet_precision(KEY, 4, 8).value

    a = np.array([1.0, 3.0])
    found = jax.jit(jax.vmap(lambda a: jax.jvp(jax.value_and_grad(logdet), (a,), (1.0,))))(a)
    np.testing.assert_allclose(found, [[16 * np.log(a), 16 / a], [16 / a, -16 / a**2]], atol=1e-9)


def test_lanczos_error_covers_a_quadrature_that_is_too_shallow():
    weights = jnp.logspace(0, 6, 300)
    gaussian = modes.Laplace(jnp.zeros(300), function_operator(lambda v: weights * v, 300))
    value, stderr = gaussian.estimate_logdet_precision(KEY, 4, 16)
    assert 100 < value - np.sum(np.log(weights)) < 4 * stderr


def test_pytree_modes_give_pytree_results_with_a_structure():
    def residuals(x, _):
        return x["a"] / 2, x["b"] * 1e6

    mode = {"a": jnp.zeros(2), "b": 0.0}
    gaussian = modes.gauss_newton(residuals, mode, structure=linalg.Diagonal(3))
    variances = gaussian.variances()
    np.testing.assert_allclose([*variances["a"], variances["b"]], [4, 4, 1e-12])
    assert jax.tree.map(jnp.shape, gaussian.sample(KEY, 5)) == {"a": (5, 2), "b": (5,)}


@pytest.mark.parametrize("precision", [[[0.1, 0.3], [0.3, 0.9]], [[1.0, 2.0], [2.0, 1.0]]])
def test_singular_or_indefinite_precision_gives_nan(precision):
    gaussian = modes.Laplace(jnp.zeros(2), np.array(precision))
    assert np.isnan(gaussian.variances()).all()
    assert np.isnan(gaussian.logdet_precision())


def test_unidentified_unknowns_never_get_a_finite_matrix_free_spread():
    gaussian = modes.gauss_newton(lambda x, _: jnp.diff(x), jnp.zeros(30), matrix_free=True)
    assert np.isnan(gaussian.sample(KEY, 2)).all()
    assert np.isnan(gaussian.estimate_variances(KEY, 2).value).all()
    assert np.isnan(gaussian.estimate_logdet_precision(KEY, 2, 8).value)


def test_wrong_shapes_and_oversized_dense_work_are_refused():
    with pytest.raises(ValueError, match=r"`precision`.*got shape \(3, 3\)"):
        modes.Laplace(jnp.zeros(2), jnp.eye(3))
    with pytest.raises(ValueError, match="flat vectors of 2"):
        modes.Laplace(jnp.zeros(2), function_operator(lambda v: v, 3))
    large = modes.gauss_newton(lambda x, _: x, jnp.zeros(100_000))
    with pytest.raises(ValueError, match="estimate_variances"):
        large.variances()
    with pytest.raises(ValueError, match="at least 2"):
        large.estimate_variances(KEY, 1)
