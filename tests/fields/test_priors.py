import jax
import numpy as np
import pytest
from scipy import integrate, special, stats

from numpyro_ode.fields import PCCorrelation, PCMixing, PCScale


def cumulative(prior, values, slopes, t):
    """The distribution function at `values`, which are a function of `t` with these slopes."""
    return integrate.cumulative_simpson(np.exp(jax.jit(prior.log_prob)(values)) * slopes, x=t)


def test_a_scale_exceeds_its_bound_with_the_stated_probability():
    assert PCScale(0.5, 0.01).cdf(0.5) == pytest.approx(0.99)


def test_a_correlation_shrinks_towards_zero():
    prior, t = PCCorrelation(0.5, 0.1), np.linspace(0, 12, 4001)
    mass = 2 * cumulative(prior, np.tanh(t), np.cosh(t) ** -2, t)
    distances = np.sqrt(-np.log(1 - np.tanh(t[1:]) ** 2))
    np.testing.assert_allclose(mass, 1 - 0.1 ** (distances / np.sqrt(np.log(4 / 3))), atol=1e-6)
    draws = prior.sample(jax.random.key(0), (40_000,))
    np.testing.assert_allclose([np.mean(draws > 0.5), np.mean(draws < -0.5)], 0.05, atol=0.005)
    assert jax.grad(prior.log_prob)(0.3) < 0
    assert np.isfinite(jax.grad(prior.log_prob)(0.0))


def test_a_correlation_shrinks_towards_one():
    prior, t = PCCorrelation(0.0, 0.9, base=1), np.linspace(1e-5, np.sqrt(2) - 1e-9, 4001)
    mass = cumulative(prior, 1 - t**2, 2 * t, t)
    np.testing.assert_allclose(np.interp([1, 2], t[1:], mass), [0.9, 1], atol=1e-4)
    assert np.mean(prior.sample(jax.random.key(0), (40_000,)) > 0) == pytest.approx(0.9, abs=0.005)


def test_the_mixing_weight_is_exponential_in_the_distance_of_dense_eigenvalues(archipelago):
    edges, _, scaled, _ = archipelago
    excess = np.linalg.eigvalsh(np.linalg.pinv(scaled)) - 1

    def distance(mixing):
        terms = np.multiply.outer(mixing, excess)
        return np.sqrt(np.sum(terms - np.log1p(terms), axis=-1))

    def exact(mixing):
        rate = np.log(3) / distance(0.5)
        return np.expm1(-rate * distance(mixing)) / np.expm1(-rate * distance(special.expit(12)))

    prior, t = PCMixing(edges, 0.5, 2 / 3), np.linspace(-16, 11.999, 4001)
    mixing = special.expit(t)
    found = cumulative(prior, mixing, mixing * (1 - mixing), t)
    np.testing.assert_allclose(found, exact(mixing[1:]), atol=1e-5)
    draws = jax.jit(lambda: prior.sample(jax.random.key(0), (10_000,)))()
    assert stats.kstest(draws, exact).pvalue > 0.01


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PCScale(0.0, 0.1), "`upper` must be positive"),
        (lambda: PCScale(1.0, 1.0), "`probability` must lie"),
        (lambda: PCCorrelation(-0.2, 0.5), "`threshold`"),
        (lambda: PCCorrelation(0.0, 0.5, base=1), "above 0.707"),
        (lambda: PCMixing([(0, 1)], 1.0, 0.5), "`upper` must lie"),
        (lambda: PCMixing(np.zeros((3, 3)), 0.5, 0.5), "no edges"),
    ],
)
def test_impossible_statements_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
