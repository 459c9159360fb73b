"""Default fits against posteriordb's reference posteriors."""

import json

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import numpyro_ode as npo

pytestmark = pytest.mark.slow


def lotka_volterra(ts, y, y_init, N):
    alpha, beta, gamma, delta = (
        numpyro.sample(name, dist.TruncatedNormal(mean, sd, low=0.0))
        for name, mean, sd in zip(
            ["alpha", "beta", "gamma", "delta"], [1, 0.05] * 2, [0.5, 0.05] * 2, strict=True
        )
    )
    start = [numpyro.sample(name, dist.LogNormal(np.log(10), 1)) for name in ("u0", "v0")]
    sigma = [numpyro.sample(name, dist.LogNormal(-1, 1)) for name in ("sigma_u", "sigma_v")]

    def rhs(t, z, _):
        return jnp.stack([alpha - beta * z[1], delta * z[0] - gamma]) * z

    z = npo.odeint("z", rhs, jnp.stack(start), jnp.append(0.0, ts))
    numpyro.sample("y", dist.LogNormal(jnp.log(z), jnp.stack(sigma)), obs=jnp.vstack([y_init, y]))


def one_comp_mm(t0, D, V, times, N_t, C_hat):
    k_a, K_m, V_m, sigma = (
        numpyro.sample(name, dist.HalfCauchy(1.0)) for name in ("k_a", "K_m", "V_m", "sigma")
    )

    def rhs(t, C, _):
        return k_a * D / V * jnp.exp(-k_a * t) - V_m / V * C / (K_m + C)

    C = npo.odeint("C", rhs, 0.0, times, t0=t0)
    numpyro.sample("C_hat", dist.LogNormal(jnp.log(C), sigma), obs=C_hat)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("model", [lotka_volterra, one_comp_mm])
def test_mcmc_matches_the_reference(model, seed, reference, assert_mean):
    folder = reference / model.__name__
    data = json.loads((folder / "data.json").read_text())
    expected = json.loads((folder / "reference.json").read_text())["log_parameters"]
    fit = npo.mcmc(model, data, seed=seed, progress=False)
    assert set(fit.log_prior) == set(expected)
    for name, summary in expected.items():
        draws = np.log(fit.posterior[name].to_numpy())
        assert_mean(draws, summary["mean"], summary["mcse_mean"])
        assert az.rhat(draws) < 1.01
