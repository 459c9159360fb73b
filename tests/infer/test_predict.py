import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.contrib.control_flow import scan

import numpyro_ode as npo


def table(ids, dv=1.0):
    rows = {"ID": np.repeat(ids, 2), "TIME": [0, 2] * len(ids), "AMT": [100, 0] * len(ids)}
    return npo.read_events(rows | {"DV": [np.nan, dv] * len(ids)})


def population(events):
    with numpyro.plate("parameter", 2):
        typical = numpyro.sample("typical", dist.Normal(np.array([-2.0, 0.0]), 0.3))
    with numpyro.plate("subject", events.n_subjects):
        log_k = numpyro.sample("log_k", dist.Normal(typical[0], 0.5))
    mean = numpyro.deterministic("mean", -jnp.exp(log_k)[events.subject] * events.ts + typical[1])
    numpyro.sample("dv", dist.Normal(mean, 0.5), obs=events.dv)


@pytest.fixture(scope="module")
def fit():
    return npo.laplace(population, {"events": table(["a", 7], -0.3)}, progress=False)


def assert_standard_normal(z):
    z = np.ravel(z)
    assert_allclose([z.mean(), z.std()], [0, 1], atol=4 / np.sqrt(z.size))


@pytest.mark.parametrize("ids", [[7, "a"], [7], [3, 7], ["x", 7, "a"]])
def test_known_subjects_keep_their_latents_and_new_ones_come_from_the_population(fit, ids):
    new = npo.predict(population, {"events": table(ids, np.nan)}, fit)
    assert list(map(str, new.posterior["subject"].to_numpy())) == list(map(str, ids))
    assert_array_equal(new.posterior["typical"], fit.posterior["typical"])
    for place, name in enumerate(ids):
        log_k = new.posterior["log_k"][..., place]
        if name in ("a", 7):
            assert_array_equal(log_k, fit.posterior["log_k"].sel(subject=str(name)))
        else:
            assert_standard_normal((log_k - fit.posterior["typical"][..., 0]) / 0.5)
    assert_standard_normal((new.posterior_predictive["dv"].data - new.posterior["mean"].data) / 0.5)
    assert "observed_data" not in new.children


def test_everybody_can_be_new_and_new_values_compile_nothing(fit, compilations):
    first = npo.predict(population, {"events": table(["a", 7])}, fit, new="subject", draws=2000)
    assert_standard_normal((first.posterior["log_k"] - first.posterior["typical"][..., 0]) / 0.5)
    compilations.clear()
    second = npo.predict(population, {"events": table(["a", 7], 2.0)}, fit, new="log_k", draws=2000)
    assert not compilations
    assert_array_equal(second.posterior["log_k"], first.posterior["log_k"])
    assert_array_equal(second.observed_data["dv"], [2, 2])


def test_a_new_regimen_is_solved_at_each_draw_and_failures_predict_nan():
    def model(events):
        k = numpyro.sample("k", dist.Normal(0.1, 0.01))
        dosed = events.with_parameters(lag={0: numpyro.sample("lag", dist.Normal(1, 1))})
        amount = npo.odeint("amount", lambda t, y, k: -k * y, 0.0, dosed, k, method="tsit5")
        numpyro.sample("count", dist.Poisson(amount), obs=np.zeros(len(events.subject), int))

    k, lag = np.array([[0.1, 0.2, 0.1]]), np.array([[0.0, 1.0, -1.0]])
    fit = az.from_dict({"posterior": {"k": k, "lag": lag}})
    regimen = table([1]).at([20.0], doses=npo.Doses(0.0, 50.0, additional=1, interval=12.0))
    with pytest.warns(UserWarning, match="'amount' failed with BAD_DOSE in 1 of 3 draws"):
        new = npo.predict(model, {"events": regimen}, fit)
    expected = 50 * (np.exp(-k * (20 - lag)) + np.exp(-k * (8 - lag)))
    assert_allclose(new.posterior["amount"][..., 0], np.where(lag < 0, np.nan, expected), rtol=1e-5)
    assert_array_equal(np.isnan(new.posterior_predictive["count"][..., 0]), lag < 0)
    assert_array_equal(new.sample_stats["failures"].sel(cause="BAD_DOSE"), lag < 0)


def test_the_prior_predicts_with_discrete_unknowns_and_unused_observations():
    def model(y):
        side = numpyro.sample("side", dist.Bernoulli(0.5))
        y = numpyro.sample("y", dist.Normal(10 * side, 1), obs=y)
        numpyro.deterministic("twice", 2 * y)

    prior = npo.predict(model, {"y": np.zeros(3)})
    y = prior.prior_predictive["y"].to_numpy()
    assert_standard_normal(y - 10 * prior.prior["side"].to_numpy()[..., None])
    assert_array_equal(prior.prior["twice"], 2 * y)


def walk(steps):
    def step(x, _):
        x = numpyro.sample("x", dist.Normal(x, 1))
        return x, x

    scan(step, 0.0, None, length=steps)


WALKED = az.from_dict({"posterior": {"x": np.tile([5.0, 9.0], (1, 1000, 1))}})


def test_a_random_walk_goes_on_from_its_last_known_step():
    x = npo.predict(walk, {"steps": 4}, WALKED, coords={"x_dim_0": range(4)}).posterior["x"]
    assert_array_equal(x[..., :2], WALKED.posterior["x"])
    assert_standard_normal(np.diff(x[..., 1:]))


def joint(steps):
    numpyro.sample("x", dist.GaussianRandomWalk(1.0, steps))


def improper(steps):
    numpyro.sample("flat", dist.ImproperUniform(dist.constraints.real, (), ()))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (walk, {}, "has 4 entries, but in the result 2"),
        (walk, {"coords": {"x_dim_0": [-1, 0, 1, 2]}}, "depend on each other"),
        (joint, {"coords": {"x_dim_0": range(4)}}, "depend on each other"),
        (joint, {"new": "y"}, "`new` names"),
        (improper, {}, "no draws of 'flat'"),
        (improper, {"new": "flat"}, "cannot be sampled"),
    ],
)
def test_what_cannot_be_matched_with_the_result_is_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        npo.predict(model, {"steps": 4}, WALKED, **options)


def test_other_subjects_of_the_same_number_need_their_axis_named():
    def model(events):
        numpyro.sample("eta", dist.Normal().expand([events.n_subjects]))

    fit = npo.laplace(model, {"events": table([1, 2])}, draws=25, progress=False)
    with pytest.raises(ValueError, match=r"subject_dims=\['eta_dim_0'\]"):
        npo.predict(model, {"events": table([2, 1])}, fit)
    new = npo.predict(model, {"events": table([2, 1])}, fit, subject_dims="eta_dim_0")
    assert_array_equal(new.posterior["eta"], fit.posterior["eta"][..., ::-1])
