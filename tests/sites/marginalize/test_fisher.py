import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

from numpyro_ode.sites.marginalize.fisher import information

REAL, POSITIVE, COUNTS = (
    np.sinh(np.linspace(-12, 12, 40_001)),
    np.geomspace(1e-9, 1e4, 40_001),
    np.arange(60),
)
FAMILIES = {
    "normal": (lambda x: dist.Normal(2 * x, x), REAL),
    "log-normal": (lambda x: dist.LogNormal(2 * x, x), POSITIVE),
    "cauchy": (lambda x: dist.Cauchy(2 * x, x), REAL),
    "laplace": (lambda x: dist.Laplace(2 * x, x), REAL),
    "exponential": (lambda x: dist.Exponential(x**2), POSITIVE),
    "gamma": (lambda x: dist.Gamma(5 * x, x**2), POSITIVE),
    "poisson": (lambda x: dist.Poisson(5 * x), COUNTS),
    "bernoulli": (lambda x: dist.Bernoulli(logits=x), COUNTS[:2]),
    "binomial": (lambda x: dist.Binomial(7, probs=x), COUNTS[:8]),
    "categorical": (lambda x: dist.Categorical(logits=x * jnp.arange(3)), COUNTS[:3]),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_each_formula_is_the_variance_of_the_score(name):
    family, values = FAMILIES[name]

    @jax.jit
    def both(x):
        log_prob, score = jax.jvp(lambda x: family(x).log_prob(values), (x,), (1.0,))
        parts, slopes = jax.jvp(lambda x: information(family(x), 0.0, 1.0), (x,), (1.0,))
        pairs = zip(parts, slopes, strict=True)
        return jnp.exp(log_prob) * score**2, sum(
            jnp.sum(p.weight * s.parameter**2) for p, s in pairs
        )

    squares, formula = both(0.6)
    variance = squares.sum() if values.dtype == int else np.trapezoid(squares, values)
    np.testing.assert_allclose(formula, variance, rtol=2e-3)


def test_a_masked_or_scaled_observation_counts_as_such():
    masked = dist.Normal(0.0, 2.0).expand([2]).mask(np.array([True, False]))
    np.testing.assert_allclose(information(masked, np.zeros(2), 3.0)[0].weight, [0.75, 0])
