"""Constraints, and fields inside NumPyro's own inference."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from numpyro.distributions import biject_to
from numpyro.infer import MCMC, NUTS, Predictive
from numpyro.infer.util import log_density
from scipy import stats

import numpyro_ode as npo
from numpyro_ode.fields import AR1, RandomWalk

SIZE = 20
ONES, RAMP = np.ones(SIZE), np.arange(SIZE)
ROWS = np.random.default_rng(0).normal(size=(2, SIZE))
STEPS = np.diff(np.eye(SIZE), axis=0)
BENDS = np.diff(STEPS, axis=0)
WALK = np.linalg.pinv(STEPS.T @ STEPS)


def test_constraints_condition_a_proper_field(assert_gaussian):
    precision = np.linalg.inv(0.6 ** np.abs(RAMP - RAMP[:, None]))
    assert_gaussian(AR1(SIZE, 1.0, 0.6).constrained(ROWS), precision, ROWS)


@pytest.mark.parametrize("rows", [RAMP, ROWS, [ONES, 3 * RAMP, RAMP + 1, ROWS[0]]])
def test_constraints_fix_a_flat_trend_and_may_repeat_each_other(assert_gaussian, rows):
    field = RandomWalk(SIZE, 2.0, order=2).constrained(rows)
    assert_gaussian(field, BENDS.T @ BENDS / 4, np.vstack([ONES, rows]))


@given(st.integers(0, 1000), st.booleans())
def test_free_coordinates_keep_lengths_and_meet_the_constraints(seed, spares_the_last):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(3, SIZE)) * ((RAMP < 10) | (not spares_the_last))
    transform = biject_to(AR1(SIZE, 1.0, 0.0).constrained(rows).support)
    basis = transform(np.eye(SIZE - 3))
    np.testing.assert_allclose(basis @ basis.T, np.eye(SIZE - 3), atol=1e-12)
    np.testing.assert_allclose(basis @ rows.T, 0, atol=1e-12)
    np.testing.assert_allclose(transform.inv(basis), np.eye(SIZE - 3), atol=1e-12)


def smooth(y=None):
    walk = numpyro.sample("walk", RandomWalk(SIZE, 0.5))
    numpyro.sample("y", dist.Normal(walk, 1.0), obs=y)


def test_plain_nuts_and_predictive_take_a_field():
    drawn = Predictive(smooth, num_samples=4000)(jax.random.key(0))["y"]
    np.testing.assert_allclose(np.var(drawn, axis=0), np.diag(WALK) / 4 + 1, rtol=0.1)
    sampler = MCMC(NUTS(smooth), num_warmup=200, num_samples=2000, progress_bar=False)
    sampler.run(jax.random.key(0), ROWS[0])
    gain = WALK / 4 @ np.linalg.inv(WALK / 4 + np.eye(SIZE))
    draws = sampler.get_samples()["walk"]
    np.testing.assert_allclose(draws.mean(axis=0), gain @ ROWS[0], atol=0.06)
    np.testing.assert_allclose(draws.var(axis=0), np.diag(gain), rtol=0.2)


def test_marginalize_keeps_a_constrained_field_banded_and_exact():
    def model(y):
        with numpyro.plate("series", 2):
            walk = numpyro.sample("walk", RandomWalk(SIZE, 0.5).constrained(RAMP))
        numpyro.sample("y", dist.Normal(walk, 1.0).to_event(2), obs=y)

    marginal = npo.marginalize(model, "walk").prepared(ROWS)
    assert isinstance(marginal.structure.base, npo.linalg.Banded)
    basis = scipy.linalg.null_space([ONES, RAMP])
    covariance = basis @ np.linalg.inv(4 * (STEPS @ basis).T @ STEPS @ basis) @ basis.T
    expected = stats.multivariate_normal(cov=covariance + np.eye(SIZE)).logpdf(ROWS).sum()
    assert jax.jit(lambda: log_density(marginal, (ROWS,), {}, {})[0])() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("rows", "message"),
    [(np.ones(3), "20 columns"), (0 * ONES, "not all zero"), (np.eye(SIZE), "zero everywhere")],
)
def test_bad_constraints_are_refused(rows, message):
    with pytest.raises(ValueError, match=message):
        AR1(SIZE, 1.0, 0.0).constrained(rows)
