from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats


@pytest.fixture(scope="session")
def linear():
    """A linear-Gaussian retrieval with every answer from the textbook, in NumPy."""
    rng = np.random.default_rng(0)
    n, m = 12, 5
    grid = np.arange(n)
    prior_cov = 2 * np.exp(-np.abs(grid[:, None] - grid) / 3)
    obs_cov = 0.1 * (np.eye(m) + 0.3)
    forward, mean, y = rng.normal(size=(m, n)), rng.normal(size=n), rng.normal(size=m)
    whiten_prior, whiten_obs = (np.linalg.inv(np.linalg.cholesky(c)) for c in (prior_cov, obs_cov))

    def residuals(x, y):
        def cast(a):
            return jnp.asarray(a, x.dtype)

        return cast(whiten_obs) @ (y - cast(forward) @ x), cast(whiten_prior) @ (x - cast(mean))

    predictive = forward @ prior_cov @ forward.T + obs_cov
    gain = prior_cov @ forward.T @ np.linalg.inv(predictive)
    kernel = gain @ forward
    return SimpleNamespace(
        forward=forward,
        mean=mean,
        y=y,
        prior_cov=prior_cov,
        obs_cov=obs_cov,
        residuals=residuals,
        predictive=predictive,
        gain=gain,
        mode=mean + gain @ (y - forward @ mean),
        covariance=prior_cov - kernel @ prior_cov,
        kernel=kernel,
        information=-np.linalg.slogdet(np.eye(n) - kernel)[1] / 2,
        evidence=stats.multivariate_normal(forward @ mean, predictive).logpdf(y),
    )
