import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from numpyro_ode import modes

LOWER, UPPER = np.array([-np.inf, 1, -np.inf, 1]), np.array([np.inf, np.inf, 3, 3])


@pytest.mark.parametrize(("link", "gap"), [("exp", np.exp), ("softplus", special.softplus)])
@given(u=st.floats(-10, 10))
def test_bounds_follow_their_links_and_invert(link, gap, u):
    bounds = modes.Bounds(LOWER, UPPER, link)
    x = bounds(jnp.full(4, u))
    expected = [u, 1 + gap(u), 3 - gap(-u), 1 + 2 * special.expit(u)]
    np.testing.assert_allclose(x, expected, atol=1e-12)
    np.testing.assert_allclose(bounds.inverse(x), u, atol=1e-9)


def test_unused_links_leave_derivatives_finite():
    slopes = jax.grad(lambda u: modes.Bounds(LOWER, UPPER)(u).sum())(jnp.array([1e4, 0, 0, 1e4]))
    np.testing.assert_allclose(slopes, [1, 1, 1, 0])


def test_bounds_broadcast_over_pytrees_and_refuse_an_empty_interval():
    bounded = modes.Bounds({"a": 0.0, "b": -np.inf})({"a": jnp.zeros(2), "b": 0.0})
    np.testing.assert_allclose([*bounded["a"], bounded["b"]], [1, 1, 0])
    with pytest.raises(ValueError, match="below `upper`"):
        modes.Bounds(2.0, 1.0)(0.0)
    assert np.isnan(modes.Bounds(0.0).inverse(-1.0))


def test_mapped_draws_are_lognormal_and_the_variance_is_the_delta_methods():
    positive = modes.PushForward(modes.Laplace(jnp.array([0.5]), 4.0), modes.Bounds(0.0))
    draws = positive.sample(jax.random.key(0), 2000)[:, 0]
    assert stats.kstest(draws, stats.lognorm(0.5, scale=np.exp(0.5)).cdf).pvalue > 0.001
    np.testing.assert_allclose(positive.centre, np.exp(0.5))
    np.testing.assert_allclose(positive.variances(), np.e / 4)


def test_a_linear_map_is_pushed_forward_exactly(linear):
    posterior = modes.Laplace(linear.mode, np.linalg.inv(linear.covariance))
    fitted = modes.PushForward(posterior, lambda x: {"y": linear.forward @ x})
    expected = linear.forward @ linear.covariance @ linear.forward.T
    np.testing.assert_allclose(fitted.covariance().as_matrix(), expected)
    np.testing.assert_allclose(fitted.variances()["y"], np.diag(expected))
