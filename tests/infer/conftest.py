from types import SimpleNamespace

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats


def _line(x, y):
    a = numpyro.sample("a", dist.Normal(0, 2))
    b = numpyro.sample("b", dist.Normal(0, 2))
    with numpyro.plate("row", len(x)):
        mean = numpyro.deterministic("fitted", a + b * x)
        numpyro.sample("y", dist.Normal(mean, 0.5), obs=y)


@pytest.fixture(scope="session")
def line():
    """A linear regression with its exact posterior. Tests share its compiled programs."""
    x = np.linspace(1, 3, 8)
    y = 1 - x + 0.5 * np.random.default_rng(0).standard_normal(8)
    design = np.column_stack([np.ones(8), x])
    covariance = np.linalg.inv(np.eye(2) / 4 + design.T @ design / 0.25)
    return SimpleNamespace(
        model=_line,
        data={"x": x, "y": y},
        design=design,
        mean=covariance @ design.T @ y / 0.25,
        covariance=covariance,
        log_evidence=stats.multivariate_normal(cov=4 * design @ design.T + np.eye(8) / 4).logpdf(y),
    )


@pytest.fixture(scope="session")
def assert_mean():
    """Assert that draws by chain have a mean, within four Monte Carlo errors."""

    def check(draws, expected, its_error=0.0):
        draws = np.asarray(draws, float)
        error = np.hypot(az.mcse(draws), its_error)
        assert abs(draws.mean() - expected) < 4 * error

    return check


@pytest.fixture
def compilations():
    """A list that grows whenever XLA compiles."""
    seen = []

    def listen(event, _, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
