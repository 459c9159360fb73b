import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

from numpyro_ode import modes


@jax.jit
def best(gains, y):
    """For y ~ N(gains * x, 1), fitted under a prior precision of 2."""
    precision = gains**2 + 2
    return modes.best_prior_precision(modes.Laplace(gains * y / precision, precision), 2.0)


def evidence(gains, y, precision):
    return stats.norm(0, np.sqrt(1 + gains**2 / precision[:, None])).logpdf(y).sum(1)


def vectors(low, high):
    return st.lists(st.floats(low, high), min_size=2, max_size=2).map(np.array)


# Two peaks, near 1e-6 and 1e2: the first is the higher for 6.0, and the second for 4.0.
@example(np.array([-2.0, 2.0]), np.array([6.0, 10.0]))
@example(np.array([-2.0, 2.0]), np.array([4.0, 10.0]))
@given(vectors(-2, 2), vectors(-10, 10))
def test_no_precision_has_more_evidence(log_gains, y):
    gains = 10**log_gains
    value, gain = best(gains, y)
    found, current = evidence(gains, y, np.array([value, 2.0]))
    assert found >= evidence(gains, y, np.logspace(-10, 12, 20_000)).max() - 1e-7
    assert gain == pytest.approx(found - current, abs=1e-6)


def test_equal_eigenvalues_have_the_closed_form_and_its_derivative():
    def closed_form(gain):
        return gain**2 / (9 - 1)

    value, slope = jax.value_and_grad(lambda g: best(g * jnp.ones(2), jnp.full(2, 3.0)).value)(2.0)
    np.testing.assert_allclose([value, slope], jax.value_and_grad(closed_form)(2.0))


def test_data_without_signal_give_infinity():
    assert best(np.ones(2), np.full(2, 0.5)).value == np.inf
    assert best(np.zeros(2), np.full(2, 0.5)).value == np.inf


def test_negative_likelihood_curvature_gives_nan():
    posterior = modes.Laplace(jnp.ones(2), jnp.array([0.5, 3.0]))
    assert np.isnan(modes.best_prior_precision(posterior, 1.0).value)
