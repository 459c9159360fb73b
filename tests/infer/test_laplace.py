import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import optimize, special

import numpyro_ode as npo

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FLAT = dist.ImproperUniform(dist.constraints.real, (), ())


def test_a_linear_gaussian_model_is_exact(line, assert_mean):
    fit = npo.laplace(line.model, line.data, progress=False)
    np.testing.assert_allclose(fit.gaussian["mode"], line.mean, rtol=1e-8)
    np.testing.assert_allclose(fit.gaussian.covariance, line.covariance, rtol=1e-8)
    assert fit.attrs["log_evidence"] == pytest.approx(line.log_evidence, rel=1e-8)
    assert fit.attrs["pareto_k"] < 0.1
    errors = np.sqrt(np.diag(line.design @ line.covariance @ line.design.T))
    np.testing.assert_allclose(fit.standard_error.fitted, errors, rtol=1e-6)
    assert_mean((fit.posterior.b - line.mean[1]) ** 2, line.covariance[1, 1])


def test_a_second_fit_is_float64_and_compiles_nothing(line, request):
    npo.laplace(line.model, line.data, progress=False)
    compilations = request.getfixturevalue("compilations")
    with jax.enable_x64(False):
        fit = npo.laplace(line.model, line.data | {"y": -line.data["y"]}, draws=0, progress=False)
    assert compilations == []
    assert fit.estimate.b == pytest.approx(-line.mean[1], rel=1e-10)
    assert "posterior" not in fit


@pytest.mark.filterwarnings("ignore:The Gaussian is a poor fit")
def test_the_jacobian_moves_the_mode_and_draws_keep_their_constraint():
    def model():
        numpyro.sample("k", dist.Binomial(9, numpyro.sample("p", dist.Uniform())), obs=6)

    fit = npo.laplace(model, progress=False)
    assert fit.estimate.p == pytest.approx(7 / 11, rel=1e-7)
    assert np.sqrt(fit.gaussian.covariance.item()) == pytest.approx(0.626783, rel=1e-5)
    assert special.logit(fit.posterior.p).std() == pytest.approx(0.626783, rel=0.1)
    fit = npo.laplace(model, jacobian=False, progress=False)
    assert fit.estimate.p == pytest.approx(2 / 3, rel=1e-7)
    assert fit.standard_error.p == pytest.approx(np.sqrt(2 / 81), rel=1e-5)


def test_parameters_that_are_not_identified_are_named():
    def model():
        numpyro.sample("c", dist.Normal())
        total = numpyro.sample("a", FLAT) + numpyro.sample("b", FLAT)
        numpyro.sample("y", dist.Normal(total), obs=0.0)

    for seed in range(5):
        with pytest.raises(ValueError, match=r"Not identified: a and b\."):
            npo.laplace(model, seed=seed, progress=False)


def test_an_estimate_at_infinity_is_refused():
    def model():  # The classes are perfectly separated.
        logits = numpyro.sample("slope", FLAT) * np.array([-2.0, -1.0, 1.0, 2.0])
        numpyro.sample("y", dist.Bernoulli(logits=logits), obs=np.array([0, 0, 1, 1]))

    for seed in range(5):
        with pytest.raises(ValueError, match="Not identified: slope"):
            npo.laplace(model, seed=seed, progress=False)


@pytest.mark.parametrize("power", [1, 4], ids=["a kink", "no curvature"])
def test_a_peak_that_is_not_quadratic_is_refused(power):
    def model():
        numpyro.sample("b", dist.Normal())
        numpyro.factor("peak", -(jnp.abs(numpyro.sample("a", FLAT)) ** power))

    for seed in range(5):
        with pytest.raises(ValueError, match=r"Not identified: a\."):
            npo.laplace(model, seed=seed, progress=False)


def test_the_estimate_does_not_depend_on_the_units():
    def model(unit):
        x = numpyro.sample("x", dist.Normal(3 * unit, unit))
        numpyro.sample("y", dist.Poisson(jnp.exp(x / unit)), obs=7)

    mode = optimize.brentq(lambda x: 3 - x + 7 - np.exp(x), 0, 5)
    for unit in (1e-9, 1.0, 1e9):
        fit = npo.laplace(model, {"unit": unit}, draws=0, progress=False)
        assert fit.estimate.x / unit == pytest.approx(mode, rel=1e-6)
        assert fit.standard_error.x / unit == pytest.approx((1 + np.exp(mode)) ** -0.5, rel=1e-4)


def test_a_second_mode_is_warned_of_and_init_picks_one():
    def model():
        z = numpyro.sample("z", dist.Normal(0, 3))
        numpyro.sample("y", dist.Normal(z**2, 0.1), obs=4.0)

    with pytest.warns(UserWarning, match="2 modes"):
        npo.laplace(model, draws=0, progress=False)
    for sign in (-1, 1):
        fit = npo.laplace(model, init={"z": sign}, starts=1, draws=0, progress=False)
        assert fit.estimate.z == pytest.approx(sign * np.sqrt(4 - 0.01 / 18))


def test_a_poor_gaussian_is_warned_of():
    def model():
        x = numpyro.sample("x", dist.Normal(0, 1).expand([20]))
        numpyro.sample("y", dist.Cauchy(x, 0.05), obs=np.zeros(20))

    with pytest.warns(UserWarning, match="poor fit"):
        npo.laplace(model, progress=False)


@pytest.mark.filterwarnings("ignore:The Gaussian is a poor fit")
def test_draws_at_which_a_solve_fails_are_counted_and_replaced():
    def model():
        a = numpyro.sample("a", dist.Normal())
        npo.odeint("y", lambda t, y, a: a * y**2, 1.0, np.array([1.0]), a)

    with pytest.warns(UserWarning, match="Site 'y' failed"):
        fit = npo.laplace(model, progress=False)
    assert np.isfinite(fit.posterior.y).all()
    assert (fit.sample_stats.failures.any("cause") == (fit.failed.a > 1)).all()
    assert fit.sample_stats.failures.sum() / 1000 == pytest.approx(special.ndtr(-1), abs=0.04)


def test_a_changed_closure_is_never_served_by_an_old_program():
    prior = {"mean": np.array([1.0, 2.0])}

    def model():
        numpyro.sample("x", dist.Normal(prior["mean"]))

    npo.laplace(model, draws=0, progress=False)
    prior["mean"] = np.array([3.0, 4.0])
    np.testing.assert_allclose(npo.laplace(model, draws=0, progress=False).estimate.x, [3, 4])


def test_a_model_may_hand_its_data_to_numpy():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal())), obs=np.log(y))

    for y in (2.0, 3.0):
        fit = npo.laplace(model, {"y": y}, draws=0, progress=False)
        assert fit.estimate.a == pytest.approx(np.log(y) / 2)
