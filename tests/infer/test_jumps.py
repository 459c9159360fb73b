import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import least_squares

import numpyro_ode as npo
from numpyro_ode.infer.density import Density
from numpyro_ode.infer.jumps import check_jumps
from numpyro_ode.sites.branches import may_jump

TIME = np.linspace(0.5, 6, 12)
HIDDEN = {
    "square": lambda t, y, tau: t**2 < tau,
    "floor": lambda t, y, tau: jnp.floor(t / tau),
    "remainder": lambda t, y, tau: t % 2.5 < tau / 2,
    "state": lambda t, y, tau: y < tau / 4,
}


def model_with(switch, breaks=lambda tau: None, **options):
    def model(y):
        tau = numpyro.sample("tau", dist.LogNormal(np.log(2), 0.1))
        gain = numpyro.sample("gain", dist.LogNormal(0, 0.2))

        def rhs(t, x, _):
            return gain * (0.2 + switch(t, x, tau))

        x = npo.odeint("x", rhs, 0.0, TIME, breaks=breaks(tau), method="tsit5", **options)
        numpyro.sample("y", dist.Normal(x, 0.05), obs=y)

    return model


DATA = {"y": 0.2 * TIME + np.minimum(TIME, np.sqrt(2.2))}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    "form", ["square", *(pytest.param(n, marks=slow) for n in list(HIDDEN)[1:])]
)
def test_a_jump_that_moves_unseen_stops_the_fit_and_names_the_parameter(form):
    with pytest.raises(ValueError, match=r"effect of .*'tau'.*`rhs` of 'x'.*`breaks=`") as error:
        npo.laplace(model_with(HIDDEN[form]), DATA, progress=False)
    assert ("'gain'" in str(error.value)) == (form == "state")


@slow
@pytest.mark.parametrize("marginal", [False, True])
def test_the_sampler_and_marginal_models_are_checked_too(marginal):
    model = model_with(HIDDEN["square"])
    with pytest.raises(ValueError, match="effect of 'tau'"):
        npo.mcmc(npo.marginalize(model, "tau") if marginal else model, DATA, progress=False)


def test_the_remedy_passes_with_no_further_compilation_and_fits(compilations):
    model = model_with(HIDDEN["square"], lambda tau: jnp.sqrt(tau)[None])
    density = Density(model, DATA)
    density.evaluator()(density.draw_prior(np.zeros(2, np.uint32)))
    compilations.clear()
    check_jumps(density, {})
    assert all("convert_element_type" in each["fun_name"] for each in compilations)
    fit = npo.laplace(model, DATA, draws=0, progress=False)

    def residuals(logs):
        tau, gain = np.exp(logs)
        mean = gain * (0.2 * TIME + np.minimum(TIME, np.sqrt(tau)))
        return np.append((mean - DATA["y"]) / 0.05, (logs - np.log([2, 1])) / [0.1, 0.2])

    expected = np.exp(least_squares(residuals, [0.7, 0]).x)
    assert_allclose([fit.estimate["tau"], fit.estimate["gain"]], expected, rtol=1e-4)


@slow
@pytest.mark.parametrize("rtol", [None, 1e-2])
@pytest.mark.parametrize(
    "switch",
    [
        lambda t, y, tau: jnp.where(y > tau / 4, y - tau / 4, 0),
        lambda t, y, tau: tau * (t % 1 < 0.5),
        lambda t, y, tau: jnp.interp(t, tau * jnp.arange(3), jnp.array([0.0, 1.0, 0.5])),
        lambda t, y, tau: jax.nn.softplus(20 * (tau - t)),
    ],
)
def test_a_kink_or_a_fixed_jump_raises_no_alarm(switch, rtol):
    assert check_jumps(Density(model_with(switch, rtol=rtol), DATA), None) is None


def test_only_a_branch_that_the_solver_cannot_place_is_suspect():
    def is_suspect(switch):
        return may_jump(jax.make_jaxpr(lambda t, y: switch(t, y, jnp.array(2.0)))(0.0, 0.0).jaxpr)

    steps = npo.ode.Piecewise([0.0, 1.0], [1.0, 2.0], linear=True)
    assert all(map(is_suspect, [*HIDDEN.values(), lambda t, y, tau: (t / tau).astype(int)]))
    assert not is_suspect(lambda t, y, tau: jnp.where(t < tau, y, steps(t)) * jnp.floor(tau))
