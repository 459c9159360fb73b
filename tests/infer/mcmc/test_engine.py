import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import numpyro_ode as npo

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def fit(line):
    return npo.mcmc(line.model, line.data, progress=False)


def test_the_draws_follow_a_conjugate_posterior(line, fit, assert_mean):
    errors = [fit.posterior[name] - mean for name, mean in zip("ab", line.mean, strict=True)]
    for i in range(2):
        assert_mean(errors[i], 0)
        for j in range(2):
            assert_mean(errors[i] * errors[j], line.covariance[i, j])


def test_the_warm_up_learns_a_strong_correlation(fit):
    assert fit.sample_stats.n_steps.mean() < 5
    assert az.ess(fit).a > 2000


def test_chains_differ_and_a_seed_fixes_them(line, fit):
    assert len(np.unique(fit.posterior.a[:, 0])) == 4
    again = npo.mcmc(line.model, line.data, progress=False)
    assert again.posterior.equals(fit.posterior)
    assert again.posterior_predictive.equals(fit.posterior_predictive)
    assert not npo.mcmc(line.model, line.data, seed=1, progress=False).posterior.equals(
        fit.posterior
    )


def test_a_second_fit_to_new_values_compiles_nothing(line, fit, compilations, assert_mean):
    mirrored = npo.mcmc(line.model, line.data | {"y": -line.data["y"]}, progress=False)
    assert compilations == []
    assert_mean(mirrored.posterior.b, -line.mean[1])
    jax.jit(lambda x: x + 1)(1.0)
    assert compilations


@pytest.mark.parametrize(
    "convert",
    [
        lambda data: pd.DataFrame(data | {"unused": "text"}),
        lambda data: {name: pd.Series(v, index=range(8, 0, -1)) for name, v in data.items()},
        lambda data: {name: values.tolist() for name, values in data.items()},
    ],
    ids=["frame", "series", "lists"],
)
def test_pandas_and_lists_give_the_same_draws_as_arrays(line, fit, convert):
    assert npo.mcmc(line.model, convert(line.data), progress=False).posterior.equals(fit.posterior)


def test_it_computes_in_float64_whatever_the_global_flag(line, fit):
    with jax.enable_x64(False):
        again = npo.mcmc(line.model, line.data, progress=False)
        assert jnp.zeros(1).dtype == jnp.float32
    assert again.posterior.equals(fit.posterior)


def test_a_given_warm_up_has_exactly_that_length(line):
    assert npo.mcmc(line.model, line.data, warmup=133, progress=False).attrs["warmup"] == 133


def test_too_few_draws_are_warned_of(line):
    with pytest.warns(UserWarning, match="effective sample size|disagree") as caught:
        short = npo.mcmc(line.model, line.data, chains=1, draws=40, progress=False)
    assert "effective sample size" in short.attrs["warnings"]
    assert caught[0].filename == __file__


def test_the_progress_bar_names_the_stages(line, capsys):
    npo.mcmc(line.model, line.data)
    shown = capsys.readouterr().err
    assert "warm-up" in shown
    assert "/4000" in shown


def test_omitted_sites_and_groups_leave_the_rest_unchanged(line, fit):
    omit = ["fitted", "a", "posterior_predictive"]
    small = npo.mcmc(line.model, line.data, omit=omit, progress=False)
    assert list(small.posterior) == ["b"]
    assert "posterior_predictive" not in small
    assert small.posterior.b.equals(fit.posterior.b)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chains": 0}, "`chains`"),
        ({"draws": 2.5}, "`draws`"),
        ({"seed": -1}, "`seed`"),
        ({"warmup": 3}, "`warmup`"),
        ({"target_accept": 80}, "`target_accept`"),
        ({"draws": 10**9}, "GB"),
        ({"omit": ["c"]}, "`omit` names"),
        ({"init": {"c": 1}}, "`init` names 'c'"),
        ({"init": {"a": [1, 2]}}, "shape"),
        ({"dims": {"c": ["k"]}}, "`dims` names"),
    ],
)
def test_a_bad_option_is_named(line, options, message):
    with pytest.raises(ValueError, match=message):
        npo.mcmc(line.model, line.data, progress=False, **options)


def test_failed_solves_are_rejected_and_counted_by_cause(assert_mean):
    def model():  # y(1) = 1 / (1 - a), which has blown up if a >= 1.
        a = numpyro.sample("a", dist.Normal())
        npo.odeint("y", lambda t, y, a: a * y**2, 1.0, np.array([1.0]), a)

    with pytest.warns(UserWarning, match="Site 'y' failed with .* cut off|effective|disagree"):
        fit = npo.mcmc(model, draws=500, progress=False)
    a = fit.posterior.a
    assert a.max() < 1.001
    assert_mean(a, stats.truncnorm(-np.inf, 1).mean())
    np.testing.assert_allclose(1 / fit.posterior.y.squeeze(), 1 - a, atol=1e-4)
    counts = fit.sample_stats.failures.sum(["chain", "draw"])
    assert counts.sel(cause=["STEP_TOO_SMALL", "MAX_STEPS"]).sum() == counts.sum() > 50
    assert "Site 'y' failed" in fit.attrs["warnings"]
    assert not fit.sample_stats.diverging.any()
    assert "observed_data" not in fit
    assert "log_likelihood" not in fit


def test_a_second_mode_is_warned_of_and_gets_chains():
    def model():
        z = numpyro.sample("z", dist.Normal(0, 3))
        numpyro.sample("y", dist.Normal(z**2, 0.1), obs=4.0)

    with pytest.warns(UserWarning, match="2 modes, with about 50% and 50%|disagree|effective"):
        fit = npo.mcmc(model, draws=100, progress=False)
    assert "They differ in z" in fit.attrs["warnings"]
    assert sorted(fit.posterior.z.mean("draw").round()) == [-2, -2, 2, 2]


def test_a_funnel_that_cannot_be_whitened_is_warned_of():
    def model():
        scale = numpyro.sample("scale", dist.LogNormal(0, 3))
        numpyro.sample("x", dist.Logistic(0, scale).expand([9]))

    with pytest.warns(UserWarning, match="diverged|disagree|effective|energy|cut short"):
        npo.mcmc(model, draws=200, max_tree_depth=6, progress=False)


def test_bounds_that_depend_on_unknowns_and_sites_in_a_scan_keep_their_priors(assert_mean):
    def model():
        top = numpyro.sample("top", dist.Uniform(1, 3))
        numpyro.sample("shares", dist.Dirichlet(np.array([1.0, 2.0, 3.0])))

        def step(bound, _):
            return numpyro.sample("x", dist.Uniform(0, bound)), None

        scan(step, top, None, length=3)

    posterior = npo.mcmc(model, progress=False).posterior
    assert_mean(posterior.top, 2)
    for i in range(3):
        assert_mean(posterior.x[..., i], 0.5**i)
        assert_mean(posterior.shares[..., i], (i + 1) / 6)
