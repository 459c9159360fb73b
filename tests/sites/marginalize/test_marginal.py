"""The forms that a model may take. Linear Gaussian ones have exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density, potential_energy
from scipy import stats

import numpyro_ode as npo

Y = np.array([0.3, -1.2, 2.0, 0.7])


def means(y):
    mu = numpyro.sample("mu", dist.Normal(0, 2))
    numpyro.deterministic("twice_mu", 2 * mu)
    with numpyro.plate("rows", len(Y)):
        z = numpyro.sample("z", dist.Normal(mu, 1))
        numpyro.deterministic("twice_z", 2 * z)
        numpyro.sample("y", dist.Normal(z, 1), obs=y)


def exact_means(mu):
    return stats.norm.logpdf(mu, 0, 2) + stats.norm.logpdf(Y, mu, np.sqrt(2)).sum()


def test_the_marginal_shows_only_what_the_latents_do_not_reach():
    value, trace = log_density(npo.marginalize(means, "z"), (Y,), {}, {"mu": 0.4})
    np.testing.assert_allclose(value, exact_means(0.4))
    assert list(trace) == ["mu", "twice_mu", "rows", "z_marginal_status", "z_marginal"]


@pytest.mark.parametrize(
    ("model", "y", "name"),
    [
        (npo.marginalize(handlers.condition(means, {"y": Y}), "z"), None, "mu"),
        (handlers.condition(npo.marginalize(means, "z"), {"y": Y}), None, "mu"),
        (npo.marginalize(handlers.scope(means, "a"), "a/z"), Y, "a/mu"),
        (handlers.scope(npo.marginalize(means, "z"), "a"), Y, "a/mu"),
        (
            npo.marginalize(handlers.reparam(means, {"z": LocScaleReparam(0)}), "z_decentered"),
            Y,
            "mu",
        ),
    ],
    ids=["inner condition", "outer condition", "inner scope", "outer scope", "reparam"],
)
def test_handlers_work_inside_and_outside(density, model, y, name):
    np.testing.assert_allclose(density(model, y)(**{name: 0.4}), exact_means(0.4))


def test_a_marginal_can_be_marginalised(density):
    marginal = npo.marginalize(npo.marginalize(means, "z"), "mu")
    expected = stats.multivariate_normal.logpdf(Y, cov=4 + 2 * np.eye(4))
    np.testing.assert_allclose(density(marginal, Y)(), expected)


def test_a_kept_site_may_depend_on_a_latent_and_keeps_its_jacobian():
    def model():
        z = numpyro.sample("z", dist.Normal())
        child = numpyro.sample("child", dist.LogNormal(z, 1))
        numpyro.sample("y", dist.Normal(z, child), obs=0.5)

    energy = jax.jit(lambda x: potential_energy(npo.marginalize(model, "z"), (), {}, {"child": x}))
    covariance = 1 + np.diag([1, np.exp(0.6)])
    np.testing.assert_allclose(
        -energy(0.3), stats.multivariate_normal.logpdf([0.3, 0.5], cov=covariance)
    )


def test_constrained_latents_are_integrated_in_unconstrained_coordinates(density, dense_laplace):
    def model():
        rate = numpyro.sample("rate", dist.Gamma(3, 2))
        share = numpyro.sample("share", dist.Uniform(0, rate))
        numpyro.sample("y", dist.Poisson(4 * share), obs=5)

    def log_joint(x):
        rate, fraction = jnp.exp(x[0]), jax.nn.sigmoid(x[1])
        prior = jax.scipy.stats.gamma.logpdf(rate, 3, scale=0.5) + x[0]
        count = jax.scipy.stats.poisson.logpmf(5, 4 * rate * fraction)
        return prior + jnp.log(fraction * (1 - fraction)) + count

    marginal = npo.marginalize(model, ["share", "rate"])
    np.testing.assert_allclose(density(marginal)(), dense_laplace(log_joint, np.zeros(2)))


def test_masked_subjects_drop_out_and_scaled_data_count_more(density):
    is_real = np.array([True, False, True, True])

    def model():
        with numpyro.plate("subjects", 4), handlers.mask(mask=is_real):
            z = numpyro.sample("z", dist.LogNormal())
            with handlers.scale(scale=2.0):
                numpyro.sample("y", dist.Normal(jnp.log(z), 1), obs=np.where(is_real, Y, np.nan))

    # N(y; m, 1)^2 = N(y; m, 1/2) / sqrt(4 pi)
    expected = stats.norm.logpdf(Y[is_real], 0, np.sqrt(1.5)) - np.log(4 * np.pi) / 2
    np.testing.assert_allclose(density(npo.marginalize(model, "z"))(), expected.sum())


def test_latents_and_kept_sites_in_a_scan():
    y = np.sin(np.arange(20.0))

    def model():
        phi = numpyro.sample("phi", dist.Normal())

        def step(previous, y):
            state = numpyro.sample("state", dist.Normal(phi * previous, 1))
            noise = numpyro.sample("noise", dist.LogNormal())
            numpyro.sample("y", dist.Normal(state, noise), obs=y)
            return state, None

        scan(step, 0.0, y)

    marginal, log_noise = npo.marginalize(model, "state"), np.linspace(-1, 1, 20)
    energy = jax.jit(lambda params: potential_energy(marginal, (), {}, params))
    root = np.linalg.inv(np.eye(20) - 0.6 * np.eye(20, k=-1))
    covariance = root @ root.T + np.diag(np.exp(2 * log_noise))
    expected = stats.multivariate_normal.logpdf(y, cov=covariance)
    expected += stats.norm.logpdf([0.6, *log_noise]).sum()
    np.testing.assert_allclose(-energy({"phi": 0.6, "noise": log_noise}), expected)
    assert repr(marginal.prepared().structure) == "Banded(size=20, bandwidth=1)"


def test_a_changed_global_is_seen():
    def model():
        numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal()), noise), obs=1.0)

    marginal = npo.marginalize(model, "z")
    for noise in (1.0, 2.0):
        expected = stats.norm.logpdf(1, 0, np.sqrt(1 + noise**2))
        np.testing.assert_allclose(log_density(marginal, (), {}, {})[0], expected)


def test_numpyros_nuts_and_predictive_recover_the_whole_posterior():
    marginal = npo.marginalize(means, "z")
    sampler = MCMC(NUTS(marginal), num_warmup=200, num_samples=2000, progress_bar=False)
    sampler.run(jax.random.key(0), Y)
    draws = sampler.get_samples()
    variance = 1 / (1 / 4 + 2)
    mean = variance * Y.sum() / 2
    np.testing.assert_allclose([draws["mu"].mean(), draws["mu"].var()], [mean, variance], atol=0.08)

    latents = Predictive(marginal, draws)(jax.random.key(1), Y)
    np.testing.assert_allclose(latents["z"].mean(axis=0), (mean + Y) / 2, atol=0.08)
    np.testing.assert_allclose(latents["z"].var(axis=0), 1 / 2 + variance / 4, atol=0.08)
    np.testing.assert_allclose(latents["twice_z"], 2 * latents["z"])
    with pytest.raises(NotImplementedError, match="pass its data"):
        Predictive(marginal, draws)(jax.random.key(1), None)


def test_svi_estimates_a_param():
    def model(y):
        mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
        scale = numpyro.param("scale", 0.5, constraint=dist.constraints.positive)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal(mu, scale)), 1), obs=y)

    marginal = npo.marginalize(model, "z")
    svi = SVI(marginal, AutoDelta(marginal), numpyro.optim.Adam(0.05), Trace_ELBO())
    params = svi.run(jax.random.key(0), 600, 2 * Y, progress_bar=False).params
    np.testing.assert_allclose(params["mu_auto_loc"], 2 * Y.mean(), atol=1e-3)
    np.testing.assert_allclose(params["scale"], np.sqrt(4 * Y.var() - 1), atol=1e-3)


def troubled(trouble):
    def model():
        z = numpyro.sample("z", dist.Normal())
        numpyro.deterministic("derived", z + numpyro.sample("w", dist.Normal()))
        numpyro.sample("y", dist.Normal(z), obs=1.0)
        trouble(z)

    return model


def stepping(previous, _):
    return numpyro.sample("state", dist.Normal(previous)), None


@pytest.mark.parametrize(
    ("sites", "trouble", "message"),
    [
        ("zz", id, r"'zz' is not in the model.*\['z', 'w'\]"),
        ("y", id, "'y' is observed"),
        ("derived", id, "'derived' is a `deterministic` site"),
        ("k", lambda z: numpyro.sample("k", dist.Poisson(1.0)), "'k' is discrete"),
        (
            ["z", "w"],
            lambda z: numpyro.sample("k", dist.Poisson(z**2)),
            "'k' is discrete and has no data",
        ),
        ("z", lambda z: numpyro.plate("rows", 9, subsample_size=3), "'rows' subsamples"),
        ("z", lambda z: numpyro.sample("b", dist.Uniform(z, z + 1)), "support of site 'b' depends"),
        ("z", lambda z: scan(stepping, z, None, 3, reverse=True), "'state'.*reverse=True"),
        ("z", handlers.scope(lambda z: scan(stepping, z, None, 3), "a"), "'a/state' is renamed"),
    ],
)
def test_a_model_that_cannot_be_marginalised_is_refused_by_site(sites, trouble, message):
    with pytest.raises(ValueError, match=message):
        npo.marginalize(troubled(trouble), sites).prepared()


@pytest.mark.parametrize(
    "options",
    [
        {"sites": []},
        {"sites": ["z", "z"]},
        {"curvature": "fisher"},
        {"adjoint": "implicit"},
        {"nodes": 0},
        {"structure": "banded"},
        {"start": {"mu": 0}},
        {"max_steps": 0},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises((ValueError, TypeError), match=f"`{next(iter(options))}`"):
        npo.marginalize(means, **{"sites": "z", **options})


def test_a_plate_around_a_marginal_is_refused():
    with numpyro.plate("copies", 2), pytest.raises(ValueError, match="can't run in a plate"):
        npo.marginalize(means, "z")(Y)
