"""Against TMB, lme4 and Stan, on published data."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer.util import log_density

import numpyro_ode as npo


def flat(name, size):
    return numpyro.sample(name, dist.ImproperUniform(dist.constraints.real, (), (size,)))


def cbpp(table):
    theta = flat("theta", 5)
    with numpyro.plate("herds", 15):
        u = numpyro.sample("u", dist.Normal(0, jnp.exp(theta[4])))
    logits = theta[0] + jnp.append(0.0, theta[1:4])[table["period"] - 1] + u[table["herd"] - 1]
    numpyro.sample("y", dist.Binomial(table["size"], logits=logits), obs=table["incidence"])


def stochastic_volatility(table):
    theta, y = flat("theta", 3), table["pdx"] - table["pdx"].mean()
    phi, sigma = jnp.tanh(theta[1]), jnp.exp(theta[2])
    u = flat("u", len(y))
    numpyro.factor("first", dist.Normal(0, sigma / jnp.sqrt(1 - phi**2)).log_prob(u[0]))
    numpyro.factor("steps", dist.Normal(phi * u[:-1], sigma).log_prob(u[1:]))
    numpyro.sample("y", dist.Normal(0, jnp.exp((theta[0] + u) / 2)), obs=y)


def theophylline(table):
    def rhs(t, y, rates):
        ka, clearance, volume = rates
        return jnp.stack([-ka * y[0], (ka * y[0] - clearance * y[1]) / volume])

    theta = flat("theta", 7)
    with numpyro.plate("subjects", 12):
        u = numpyro.sample("u", dist.Normal(0, jnp.exp(theta[3:6])).to_event(1))
    y0 = jnp.outer(table["Dose"][::11], jnp.array([1.0, 0.0]))
    rates, subject = jnp.exp(theta[:3] + u), table["Subject"] - 1
    states = npo.odeint("states", rhs, y0, table["Time"], rates, subject=subject, rtol=1e-9)
    numpyro.sample("y", dist.Normal(states[:, 1], jnp.exp(theta[6])), obs=table["conc"])


def load(reference, model):
    folder = reference / model.__name__
    table = pd.read_csv(folder / "data.csv").select_dtypes("number")
    answers = json.loads((folder / "reference.json").read_text())
    return {name: table[name].to_numpy() for name in table}, answers


@pytest.mark.parametrize("model", [cbpp, stochastic_volatility, theophylline])
def test_values_gradients_and_modes_match_tmb(reference, model):
    table, answers = load(reference, model)
    marginal = npo.marginalize(model, "u").prepared(table)

    @jax.jit
    def evaluate(theta):
        def results(theta):
            conditional = marginal.conditional({"theta": theta}, table)
            spread = jnp.sqrt(conditional.cholesky.variances())
            parts = (conditional.split(x)["u"].T.ravel() for x in (conditional.mode, spread))
            return conditional.log_marginal, (*parts, conditional.log_marginals)

        return jax.value_and_grad(results, has_aux=True)(theta)

    for point in [*answers["fixed_points"], answers["mle"]]:
        (value, (mode, spread, groups)), gradient = evaluate(np.array(point["theta"], float))
        np.testing.assert_allclose(value, point["laplace_loglik"], rtol=1e-8)
        np.testing.assert_allclose(gradient, point["gradient"], rtol=1e-6, atol=1e-6)
        np.testing.assert_allclose(mode, point["mode"], atol=1e-6)
    np.testing.assert_allclose(spread, point["mode_sd"], rtol=1e-6)
    if groups is not None:
        # Theophylline's rows at time zero depend on no latent, and still go with their subject.
        np.testing.assert_allclose(groups.sum(), value)


def test_quadrature_matches_lme4(reference, density):
    table, answers = load(reference, cbpp)
    lme4 = answers["lme4"]["nAGQ25"]
    evaluate = density(npo.marginalize(cbpp, "u", nodes=25), table, gradient=True)
    for point, expected in zip(
        answers["fixed_points"], lme4["loglik_at_fixed_points"], strict=True
    ):
        value, _ = evaluate(theta=np.array(point["theta"], float))
        np.testing.assert_allclose(value, expected, atol=1e-6)
    value, gradient = evaluate(theta=np.append(lme4["beta"], np.log(lme4["sd"])))
    np.testing.assert_allclose(value, lme4["loglik"], atol=1e-6)
    np.testing.assert_allclose(gradient["theta"], 0, atol=1e-3)


@pytest.mark.parametrize("centred", [False, True])
def test_gaussian_process_hyperparameters_match_stan(reference, centred):
    folder = reference / "gp_pois_regr"
    data = json.loads((folder / "data.json").read_text())
    answers = json.loads((folder / "reference.json").read_text())["parameters"]
    squares = np.subtract.outer(data["x"], data["x"]) ** 2

    def model():
        rho = numpyro.sample("rho", dist.Gamma(25, 4))
        alpha = numpyro.sample("alpha", dist.HalfNormal(2))
        root = jnp.linalg.cholesky(alpha**2 * jnp.exp(-squares / (2 * rho**2)) + 1e-10 * np.eye(11))
        if centred:
            f = numpyro.sample("z", dist.MultivariateNormal(np.zeros(11), scale_tril=root))
        else:
            f = root @ numpyro.sample("z", dist.Normal(np.zeros(11)))
        numpyro.sample("k", dist.Poisson(jnp.exp(f)), obs=np.array(data["k"]))

    rho, alpha = np.meshgrid(np.linspace(3, 9, 25), np.linspace(0.8, 8, 25))
    grid, marginal = {"rho": rho.ravel(), "alpha": alpha.ravel()}, npo.marginalize(model, "z")
    log_densities = jax.lax.map(lambda point: log_density(marginal, (), {}, point)[0], grid)
    assert np.all(np.isfinite(log_densities))
    weights = jax.nn.softmax(log_densities)
    for name, values in grid.items():
        mean, sd = weights @ values, np.sqrt(np.cov(values, aweights=weights, ddof=0))
        np.testing.assert_allclose(mean, answers[name]["mean"], atol=0.05 * answers[name]["sd"])
        np.testing.assert_allclose(sd, answers[name]["sd"], rtol=0.05)
