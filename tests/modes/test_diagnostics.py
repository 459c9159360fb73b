import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_ode import modes

KEY = jax.random.key(0)


@pytest.fixture(scope="module", params=[False, True], ids=["dense", "matrix-free"])
def posterior(request, linear):
    return modes.gauss_newton(linear.residuals, linear.mode, linear.y, matrix_free=request.param)


def test_exact_diagnostics_match_the_textbook(posterior, linear):
    kernel = modes.averaging_kernel(posterior, linear.prior_cov)
    np.testing.assert_allclose(kernel.as_matrix(), linear.kernel, atol=1e-9)
    np.testing.assert_allclose(kernel.T.mv(jnp.eye(12)[3]), linear.kernel[3], atol=1e-9)
    residuals = linear.residuals(linear.mode, linear.y)
    for found, expected in [
        (modes.degrees_of_freedom(kernel), np.trace(linear.kernel)),
        (modes.information_content(posterior, linear.prior_cov), linear.information),
        (
            modes.log_evidence(posterior, residuals, linear.prior_cov, linear.obs_cov),
            linear.evidence,
        ),
    ]:
        assert found.value == pytest.approx(expected)
        assert found.stderr == 0


def test_hutchinson_error_matches_its_own_distribution(posterior, linear):
    kernel = modes.averaging_kernel(posterior, linear.prior_cov)
    keys = jax.random.split(KEY, 200)
    values, errors = jax.vmap(lambda key: modes.degrees_of_freedom(kernel, key=key))(keys)
    # With random signs, one probe's variance is twice the squares off the symmetric diagonal.
    symmetric = (linear.kernel + linear.kernel.T) / 2
    sd = np.sqrt(2 * (np.sum(symmetric**2) - np.sum(np.diag(symmetric) ** 2)) / 32)
    assert np.all(np.abs(values - np.trace(linear.kernel)) < 4 * sd)
    assert abs(values.mean() - np.trace(linear.kernel)) < 4 * sd / np.sqrt(200)
    assert np.std(values) == pytest.approx(sd, rel=4 / np.sqrt(400))
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(sd, rel=0.05)


def test_probed_evidence_is_within_four_standard_errors(posterior, linear):
    residuals = linear.residuals(linear.mode, linear.y)
    value, stderr = modes.log_evidence(
        posterior, residuals, linear.prior_cov, linear.obs_cov, key=KEY, num_probes=128
    )
    assert abs(value - linear.evidence) <= 4 * stderr + 1e-9
    assert stderr < 0.5


def test_reduced_chi_squared_is_the_innovations(linear):
    innovation = linear.y - linear.forward @ linear.mean
    expected = innovation @ np.linalg.solve(linear.predictive, innovation) / 5
    residuals = linear.residuals(linear.mode, linear.y)
    assert modes.reduced_chi_squared(residuals, 12) == pytest.approx(expected)
    assert np.isnan(modes.reduced_chi_squared(residuals, 17))


def test_evidence_refuses_residuals_without_the_priors(posterior, linear):
    with pytest.raises(ValueError, match="the prior's 12"):
        modes.log_evidence(posterior, jnp.zeros(5), 1.0, 1.0)
