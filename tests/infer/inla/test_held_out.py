"""One latent, two observations: each is predicted from the other, and quadrature is the check."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from scipy import optimize, special, stats

from numpyro_ode import linalg
from numpyro_ode.infer.inla.held_out import hold_out

CASES = {
    "poisson": (
        lambda x: dist.Poisson(20 * jnp.exp(x)),
        lambda x: stats.poisson(20 * np.exp(x)),
        31,
    ),
    "sharp": (lambda x: dist.Normal(x, 0.002), lambda x: stats.norm(x, 0.002), 0.4),
    "binomial": (
        lambda x: dist.Binomial(9, logits=3 * x),
        lambda x: stats.binom(9, special.expit(3 * x)),
        2,
    ),
    "overdispersed": (
        lambda x: dist.NegativeBinomial2(5 * jnp.exp(x), 4.0),
        lambda x: stats.nbinom(4, 4 / (4 + 5 * np.exp(x))),
        9,
    ),
    "proportional": (
        lambda x: dist.Normal(jnp.exp(x), 0.1 * jnp.exp(x)),
        lambda x: stats.norm(np.exp(x), 0.1 * np.exp(x)),
        1.5,
    ),
}


def held_out(model, mode, shift, covariance):
    def run():
        def trace(x):
            return handlers.trace(model).get_trace(x)

        return hold_out(trace, jnp.array(mode), jnp.array(shift), linalg.from_matrix(covariance))

    return jax.jit(run, compiler_options={"xla_backend_optimization_level": 0})()


@pytest.mark.parametrize("case", CASES)
def test_dividing_out_an_observation_leaves_the_prior(case):
    ours, theirs, y = CASES[case]
    prior, x = stats.norm(0.1, 0.3), np.linspace(-2, 2, 40_001)

    def likelihood(x):
        return theirs(x).pmf(y) if isinstance(y, int) else theirs(x).pdf(y)

    def log_joint(x):
        return prior.logpdf(x) + np.log(likelihood(x) + 1e-300)

    rough = x[np.argmax(log_joint(x))]
    mode = optimize.minimize_scalar(lambda x: -log_joint(x), (rough - 1e-4, rough + 1e-4)).x
    near = np.linspace(-1e-3, 1e-3, 9)
    *_, second, third, _ = np.polynomial.polynomial.polyfit(near, log_joint(mode + near), 4)
    variance = -1 / (2 * second)

    def model(x):
        numpyro.sample("y", ours(x[0]), obs=y)

    found = held_out(model, [mode], [3 * third * variance**2], jnp.array([[variance]]))["y"]
    assert np.exp(found.log_cpo) == pytest.approx(
        np.trapezoid(prior.pdf(x) * likelihood(x), x), 0.01
    )
    expected = np.trapezoid(prior.pdf(x) * theirs(x).cdf(y), x)
    assert float(found.pit) == pytest.approx(expected, abs=3e-3)


def test_what_one_line_cannot_hold_gets_no_answer():
    def model(x):
        numpyro.sample("two", dist.Normal(x[0], jnp.exp(x[1])), obs=0.5)
        numpyro.sample("vector", dist.MultivariateNormal(x, np.eye(2)), obs=np.zeros(2))
        numpyro.sample("fixed", dist.Normal(), obs=1.0)

    found = held_out(model, [0.0, 0.0], [0.0, 0.0], jnp.eye(2) / 10)
    assert "vector" not in found
    assert np.isnan(found["two"]).all()
    np.testing.assert_allclose(found["fixed"], [stats.norm.logpdf(1), stats.norm.cdf(1)], 1e-5)


def test_curvature_across_the_line_moves_the_prediction():
    def model(x):
        numpyro.sample("y", dist.Normal(x[0] + jnp.sum(x[1:] ** 2) / 100, 0.5), obs=0.0)

    # With standard normal priors the mode is zero, and H^-1 grad(log det H) / 2 is 0.8 * 0.2.
    covariance = jnp.diag(jnp.append(0.2, jnp.ones(20)))
    found = held_out(model, np.zeros(21), -0.16 * np.eye(21)[0], covariance)["y"]
    expected = stats.chi2(20).expect(lambda squares: stats.norm(squares / 100, 1.25**0.5).cdf(0))
    assert float(found.pit) == pytest.approx(expected, abs=2e-3)


def test_a_curved_predictor_of_several_latents_gets_a_close_answer_or_none():
    def predictor(x):
        return jnp.exp(0.4 * x[0]) + jnp.exp(0.3 * x[1] + 0.1 * x[0])

    @jax.jit
    def fit(y, sd):
        def energy(x):
            return x @ x / 2 + ((y - predictor(x)) / sd) ** 2 / 2

        curvature = jax.hessian(energy)
        mode = jax.lax.fori_loop(
            0, 4000, lambda _, x: x - 0.002 * jax.grad(energy)(x), jnp.zeros(2)
        )
        covariance = jnp.linalg.inv(curvature(mode))
        shift = -covariance @ jax.grad(lambda x: jnp.log(jnp.linalg.det(curvature(x))))(mode) / 2

        def trace(x):
            site = handlers.trace(lambda: numpyro.sample("y", dist.Normal(predictor(x), sd), obs=y))
            return site.get_trace()

        return hold_out(trace, mode, shift, linalg.from_matrix(covariance))["y"].log_cpo

    grid = np.linspace(-7, 7, 701)
    x = np.stack(np.meshgrid(grid, grid))
    weights = stats.norm.pdf(x).prod(axis=0) * 0.02**2

    def error(y, sd):
        return abs(fit(y, sd) - np.log(np.sum(weights * stats.norm.pdf(y, predictor(x), sd))))

    assert error(2.0, 1.0) < 0.1
    assert error(3.0, 1.0) < 0.1
    errors = np.array([error(y, sd) for y in (1.0, 2.0, 3.0, 4.0, 6.0) for sd in (0.3, 0.6, 1.0)])
    assert np.all(np.isnan(errors) | (errors < 0.4))
