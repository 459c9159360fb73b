import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
from scipy import optimize

from numpyro_ode import Status, modes

T = np.arange(1, 21) / 5


# From More, Garbow and Hillstrom (1981). The last two end with large residuals.
def rosenbrock(x, _=None):
    return jnp.array([10 * (x[1] - x[0] ** 2), 1 - x[0]])


def freudenstein_roth(x, _=None):
    a, b = x
    return jnp.array([-13 + a + ((5 - b) * b - 2) * b, -29 + a + ((b + 1) * b - 14) * b])


def brown_dennis(x, _=None):
    return (x[0] + T * x[1] - np.exp(T)) ** 2 + (x[2] + x[3] * np.sin(T) - np.cos(T)) ** 2


@pytest.mark.parametrize(
    ("residuals", "start", "damping"),
    [
        (rosenbrock, [-1.2, 1.0], 1.0),
        (freudenstein_roth, [0.5, -2.0], 0.0),
        (brown_dennis, [25.0, 5.0, -5.0, -1.0], 1.0),
    ],
)
def test_it_matches_scipy(residuals, start, damping):
    found = optx.least_squares(residuals, modes.GaussNewtonCG(damping=damping), jnp.array(start))
    jacobian = jax.jit(jax.jacfwd(residuals))
    expected = optimize.least_squares(jax.jit(residuals), start, jacobian, ftol=1e-15, xtol=1e-15)
    np.testing.assert_allclose(found.value, expected.x, rtol=1e-5)


def test_one_full_step_solves_a_linear_problem(linear):
    solver = modes.GaussNewtonCG(forcing=0.0)
    found = optx.least_squares(
        linear.residuals, solver, linear.mean, linear.y, max_steps=1, throw=False
    )
    np.testing.assert_allclose(found.value, linear.mode, atol=1e-9)


def test_many_unknowns_in_mixed_units_and_their_derivative():
    units = np.logspace(-6, 6, 20_000)

    def total(y):
        def residuals(x, _):
            return {"data": jnp.exp(x / units) - y}

        found = modes.minimise(residuals, jnp.zeros_like(units), solver=modes.GaussNewtonCG())
        return jnp.sum(found.value / units), found.value / units

    y = np.linspace(1, 9, len(units))
    run = jax.jit(jax.grad(total, has_aux=True)).lower(y).compile()
    slopes, found = run(y)
    np.testing.assert_allclose(found, np.log(y), atol=1e-8)
    np.testing.assert_allclose(slopes, 1 / y, rtol=1e-7)
    assert run.memory_analysis().temp_size_in_bytes < 100 * y.nbytes


def test_reverse_only_residuals_and_the_exact_derivative():
    @jax.custom_vjp
    def square(z):
        return z**2

    square.defvjp(lambda z: (z**2, z), lambda z, cotangent: (2 * z * cotangent,))

    def mode(y, start):
        solver, options = modes.GaussNewtonCG(), {"jac": "bwd"}
        found = modes.minimise(
            lambda z, _: (z, y - square(z)), start, solver=solver, options=options
        )
        return found.value, found.status

    run = jax.jit(jax.value_and_grad(mode, has_aux=True))
    (value, _), slope = run(4.0, 1.0)
    np.testing.assert_allclose([value, slope], [1.870829, 0.267261], atol=1e-6)
    assert run(4.0, 0.0)[0][1] == Status.NOT_A_MINIMUM


def test_unidentified_unknowns_are_not_a_minimum():
    found = modes.minimise(
        lambda x, _: x[0] * x[1] * T - np.sin(T),
        jnp.array([0.3, 1.1]),
        solver=modes.GaussNewtonCG(),
    )
    assert found.status == Status.NOT_A_MINIMUM
