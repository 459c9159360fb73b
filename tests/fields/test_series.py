import jax
import numpy as np
import pytest
from scipy import stats

from numpyro_ode.fields import AR1, RandomWalk

SIZE = 9
ONES, RAMP = np.ones(SIZE), np.arange(SIZE) - 4.0
LAGS = np.abs(RAMP - RAMP[:, None])


def walk_precision(order, cyclic):
    identity = np.eye(SIZE)
    step = np.linalg.matrix_power(np.roll(identity, 1, 1) - identity, order)
    step = step if cyclic else step[:-order]
    return step.T @ step


def test_an_autoregression_has_geometric_correlations(assert_gaussian):
    assert_gaussian(AR1(SIZE, 2.0, -0.7), np.linalg.inv(4 * (-0.7) ** LAGS))


def test_parameters_broadcast_against_values():
    scales, correlations = np.array([[1.0], [2.0]]), np.array([0.1, 0.5, 0.9])
    field = AR1(SIZE, scales, correlations)
    draws = jax.jit(lambda: field.sample(jax.random.key(0), (4,)))()
    assert draws.shape == (4, 2, 3, SIZE)
    expected = stats.multivariate_normal(cov=4 * 0.5**LAGS).logpdf(draws[:, 1, 1])
    np.testing.assert_allclose(jax.jit(field.log_prob)(draws)[:, 1, 1], expected)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(("order", "cyclic"), [(1, False), (1, True), (2, False), (2, True)])
def test_a_walk_has_independent_differences(assert_gaussian, order, cyclic, scaled):
    precision = walk_precision(order, cyclic)
    if scaled:
        precision *= stats.gmean(np.diag(np.linalg.pinv(precision)))
    null = [ONES, RAMP] if order == 2 and not cyclic else [ONES]
    field = RandomWalk(SIZE, 0.5, order=order, cyclic=cyclic, scaled=scaled)
    assert_gaussian(field, 4 * precision, null)


def test_a_second_order_walk_leaves_its_trend_free():
    log_prob = jax.jit(RandomWalk(SIZE, order=2).log_prob)
    wave = np.sin(RAMP)
    assert log_prob(wave + 100 * RAMP) == pytest.approx(log_prob(wave))
    assert log_prob(wave + 1) == -np.inf


def test_a_long_walk_is_scaled_to_its_continuous_limit():
    # Brownian motion less its mean has the variance 1/12 + (t - 1/2)^2, a unit of time.
    size = 100_000
    variance = size * stats.gmean(1 / 12 + np.linspace(-0.5, 0.5, size) ** 2)
    scaled, plain = RandomWalk(size, scaled=True), RandomWalk(size, variance**-0.5)
    gap = jax.jit(lambda x: scaled.log_prob(x) - plain.log_prob(x))(np.zeros(size))
    assert abs(gap) / size < 1e-4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RandomWalk(2, order=2), "at least 3"),
        (lambda: RandomWalk(5, order=3), "1 or 2"),
        (lambda: AR1(2.5, 1.0, 0.0), "integer"),
        (lambda: AR1(5, -1.0, 0.0), "scale"),
        (lambda: AR1(5, 1.0, 1.5), "correlation"),
        (lambda: AR1(5, 1.0, 0.5).log_prob(np.zeros(4)), "5 entries"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
