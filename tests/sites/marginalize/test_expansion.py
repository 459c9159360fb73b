"""An ODE inside the integrand, and the third derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.util import log_density

import numpyro_ode as npo
from numpyro_ode.sites.marginalize import conditional_of

SUBJECT, TIME = np.array([2, 0, 1, 0, 2, 1]), np.array([0.5, 1.0, 0.4, 0.3, 1.0, 1.0])
Y = np.array([0.7, 0.4, 0.9, 0.8, 0.5, 0.6])


def growth(solved, **options):
    """y' = a y^2 from y(0) = 1, which blows up at t = 1 / a."""

    def model():
        centre = numpyro.sample("centre", dist.Normal(np.zeros(3)))
        a = numpyro.sample("a", dist.Normal(centre, 0.5))
        if solved:
            y = npo.odeint(
                "y", lambda t, y, a: a * y**2, np.ones(3), TIME, a, subject=SUBJECT, **options
            )
        else:
            y = 1 / (1 - a[SUBJECT] * TIME)
        numpyro.sample("seen", dist.Normal(y, 0.2), obs=Y)

    return model


def compiled(marginal):
    def density(centre):
        value, trace = log_density(marginal, (), {}, {"centre": centre})
        return value, (conditional_of(trace).log_marginals, trace.get("y_status", {}).get("value"))

    return jax.jit(jax.value_and_grad(density, has_aux=True))


@pytest.mark.parametrize(
    ("curvature", "sensitivity"),
    [
        ("gauss-newton", "auto"),
        pytest.param("exact", "auto", marks=pytest.mark.slow),
        pytest.param("exact", "adjoint", marks=pytest.mark.slow),
        pytest.param("gauss-newton", "adjoint", marks=pytest.mark.slow),
    ],
)
def test_a_solve_gives_what_its_closed_form_does_and_fails_by_subject(curvature, sensitivity):
    solved, closed = (
        compiled(npo.marginalize(growth(s, sensitivity=sensitivity), "a", curvature=curvature))
        for s in (True, False)
    )
    centre = np.array([-0.5, 0.3, -1.0])
    (value, (groups, _)), gradient = solved(centre)
    (expected, (expected_groups, _)), expected_gradient = closed(centre)
    np.testing.assert_allclose([value, *groups], [expected, *expected_groups], atol=1e-5)
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-4)

    (value, (groups, statuses)), _ = solved(np.array([-0.5, 3.0, -1.0]))
    assert value == -np.inf
    np.testing.assert_array_equal(statuses != 0, [False, True, False])
    np.testing.assert_allclose(groups, expected_groups * np.array([1, np.nan, 1]), atol=1e-5)


def test_the_hessian_can_be_differentiated_for_third_derivatives():
    def model():
        z = numpyro.sample("z", dist.Normal(np.zeros(2)))
        numpyro.sample("y", dist.Poisson(jnp.exp(z)), obs=np.array([3, 0]))

    conditional, z = npo.marginalize(model, "z").conditional({}), np.array([0.2, -1.0])
    slope = jax.jit(jax.grad(lambda z: conditional.hessian(z).factor().logdet()))(z)
    np.testing.assert_allclose(slope, np.exp(z) / (1 + np.exp(z)))
