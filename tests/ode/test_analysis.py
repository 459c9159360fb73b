import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from numpyro_ode import ode


def decay(t, y, k):
    return -k * y


@pytest.mark.parametrize("mode", ["forward", "adjoint", "discrete"])
def test_an_objective_has_its_gradient_in_every_mode(mode):
    def solved(k, y0, end):
        terms = {"terminal": lambda y, k: k * y, "running": lambda t, y, k: k * y**2}
        jacobians = (lambda t, y, k: -k, lambda t, y, k: -y) if mode == "adjoint" else None
        options = {"method": "tsit5", "sensitivity": mode, "rhs_jacobian": jacobians, "atol": 1e-12}
        return ode.objective(decay, y0, end, k, **terms, **options)

    def exact(k, y0, end):
        return k * y0 * jnp.exp(-k * end) - y0**2 * jnp.expm1(-2 * k * end) / 2

    results = (jax.jit(jax.value_and_grad(fn, (0, 1, 2)))(0.7, 2.0, 1.1) for fn in (solved, exact))
    assert_allclose(*map(jax.tree.leaves, results), rtol=2e-5)


def test_a_failed_objective_is_nan_whatever_its_terminal_term_does():
    terminal = lambda y, _: jnp.where(y > 0, 1.0, 0.0)  # noqa: E731
    assert np.isnan(
        ode.objective(lambda t, y, _: y**2, 1.0, 2.0, terminal=terminal, method="tsit5")
    )


def test_sensitivities_propagate_a_covariance():
    ts, y0, k = np.array([0.5, 2.0]), np.array([1.0, 3.0]), 0.4
    result = ode.sensitivities(decay, y0, ts, k, wrt="both", method="tsit5")
    expected = np.stack([np.exp(-k * t) * np.column_stack([-t * y0, np.eye(2)]) for t in ts])
    assert_allclose(result.matrix, expected, rtol=1e-5)
    covariance = np.array([[2.0, 0.5, 0], [0.5, 1, 0], [0, 0, 3]])
    assert_allclose(result.propagate(covariance), expected @ covariance @ expected.mT, rtol=2e-5)
    with pytest.raises(ValueError, match=r"shape \(3, 3\)"):
        result.propagate(np.ones(3))


def test_in_a_population_each_row_is_differentiated_in_its_own_inputs():
    k, ts, subject = np.array([1.0, 2.0]), np.array([1.0, 0.5, 2.0]), np.array([1, 0, 1])
    result = ode.sensitivities(decay, 1.0, ts, k, subject=subject, method="tsit5")
    assert_allclose(result.matrix[:, 0, 0], -ts * np.exp(-k[subject] * ts), rtol=1e-5)
