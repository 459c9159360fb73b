import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from numpyro_ode.infer.mcmc.metric import Metric


def covariance_of(metric):
    return np.array([metric.times(metric.transpose_times(e)) for e in np.eye(len(metric.scale))])


@given(st.integers(1, 8), st.integers(0, 1000))
def test_a_gaussian_is_learnt_exactly_in_any_units_from_badly_mixed_draws(size, seed):
    rng = np.random.default_rng(seed)
    units = 10.0 ** rng.uniform(-6, 6, size)
    root = np.eye(size) + np.tril(rng.normal(size=(size, size)), -1) / 2
    draws = np.cumsum(rng.normal(size=(10 * size, size)), axis=0)
    draws -= draws.mean(axis=0)
    gradients = -np.linalg.solve(root @ root.T, draws.T).T
    for metric in (
        Metric.from_draws(draws * units, gradients / units, size),
        Metric.from_factor(units[:, None] * root, size),
    ):
        np.testing.assert_allclose(
            covariance_of(metric) / np.outer(units, units), root @ root.T, atol=1e-3
        )
