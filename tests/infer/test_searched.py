import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose

import numpyro_ode as npo
from numpyro_ode.infer import searched

Y = np.array([0.3, 1.9, -0.4])


def model():
    mean = numpyro.sample("mean", dist.Normal())
    u = numpyro.sample("u", dist.Normal(mean, 1).expand([3]))
    x = npo.argmin("x", lambda x, u: jnp.sum((x - 2 * u) ** 2), np.zeros(3), u)
    numpyro.sample("y", dist.Normal(x, 1), obs=Y)


MARGINAL = npo.marginalize(model, "u")


@pytest.mark.parametrize("most", [0, 10**9], ids=["compiled", "borrowed"])
def test_the_latents_are_the_same_wherever_their_search_runs(most, monkeypatch):
    monkeypatch.setattr(searched, "_MOST_BORROWED", most)
    fit = npo.laplace(MARGINAL, draws=500, progress=False)
    design = np.column_stack([np.zeros(3), 2 * np.eye(3)])
    prior = np.ones((4, 4)) + np.diag([0, 1, 1, 1])
    covariance = np.linalg.inv(np.linalg.inv(prior) + design.T @ design)
    sds = np.sqrt(np.diag(covariance))[1:]
    assert_allclose(fit.estimate["u"], (covariance @ design.T @ Y)[1:], rtol=1e-6)
    assert_allclose(fit.standard_error["u"], sds, rtol=1e-4)
    assert_allclose(fit.posterior["u"].std(["chain", "draw"]), sds, rtol=0.12)
    assert_allclose(fit.sample_stats["latent_log_weight"], 0, atol=1e-6)


def test_a_search_is_borrowed_from_a_program_of_an_equal_marginal():
    def pairs():
        mean = numpyro.sample("mean", dist.Normal())
        u, v = (numpyro.sample(name, dist.Normal(mean).expand([3])) for name in "uv")
        x = npo.argmin("x", lambda x, sums: jnp.sum((x - sums) ** 2), np.zeros(3), u + v)
        numpyro.sample("y", dist.Normal(x, 1), obs=Y)

    fit = npo.laplace(npo.marginalize(pairs, ["u", "v"]), draws=100, progress=False)
    found = npo.check(npo.marginalize(pairs, ["u", "v"]), None, fit, progress=False)
    assert_allclose(found.summary["largest_shift"], 0, atol=1e-4)
