from dataclasses import make_dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
from scipy import optimize

from numpyro_ode import Status, modes


def quartic(z, y):
    """Its positive mode is sqrt(y - 1/2)."""
    return z**2 / 2 + (y - z**2) ** 2 / 2


def parabola(z, a):
    return a * z**2 / 2 - z


@pytest.mark.parametrize(
    "orders",
    [(jax.grad,) * 3, (jax.jacfwd, jax.grad, jax.jacfwd), (jax.grad, jax.jacfwd, jax.jacfwd)],
    ids=["rrr", "frf", "rff"],
)
def test_implicit_is_right_to_third_order(orders):
    def derivatives(y):
        mode = modes.minimise(quartic, 1.0, y).value
        return mode, ()

    def differentiate(function, order):
        def higher(y):
            slope, lower = order(lambda y: (lambda out: (out[0], out))(function(y)), has_aux=True)(
                y
            )
            return slope, (*lower[1], lower[0])

        return higher

    for order in orders:
        derivatives = differentiate(derivatives, order)
    third, lower = jax.jit(derivatives)(4.0)
    expected = [3.5**0.5, 3.5**-0.5 / 2, -(3.5**-1.5) / 4, 3 / 8 * 3.5**-2.5]
    np.testing.assert_allclose([*lower, third], expected)


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("adjoint", [modes.Implicit(), modes.OneStep()])
def test_a_failure_has_a_status_and_no_derivative(adjoint, differentiate):
    def mode(a):
        found = modes.minimise(parabola, 0.0, a, adjoint=adjoint)
        return found.value, found

    slopes, found = jax.jit(jax.vmap(differentiate(mode, has_aux=True)))(jnp.array([2.0, 0.0]))
    np.testing.assert_allclose([found.value, slopes], [[0.5, np.nan], [-0.25, np.nan]])
    assert list(found.ok) == [True, False]


def test_running_out_of_steps_gives_no_implicit_gradient():
    def mode(y):
        return optx.minimise(
            quartic, modes.Newton(), 9.0, y, max_steps=2, adjoint=modes.Implicit(), throw=False
        ).value

    assert np.isnan(jax.grad(mode)(4.0))


COUPLING = np.array([[2.0, 0.5], [0.5, 1.0]])


def coupled(x, theta):
    return x @ COUPLING @ x / 2 + jnp.sum(jnp.exp(theta[0] * x)) - theta[1] * x[0]


@pytest.mark.parametrize(
    ("solver", "adjoint"),
    [
        (modes.Newton(), modes.Implicit()),
        (modes.Newton(), modes.OneStep()),
        (modes.Newton(), modes.KStep(50)),
        (modes.Newton(), optx.RecursiveCheckpointAdjoint()),
        (optx.BFGS(1e-10, 1e-10), modes.Implicit()),
        (optx.GradientDescent(0.3, 1e-12, 1e-12), modes.KStep(60)),
    ],
    ids=lambda x: type(x).__name__,
)
def test_gradient_matches_central_differences_of_scipy(solver, adjoint):
    def reference(a, b):
        root = optimize.root(lambda x: COUPLING @ x + a * np.exp(a * x) - [b, 0], [0, 0], tol=1e-14)
        return root.x.sum()

    def total(theta):
        return optx.minimise(coupled, solver, jnp.zeros(2), theta, adjoint=adjoint).value.sum()

    a, b, h = 0.5, 2.0, 1e-5
    expected = [
        reference(a + h, b) - reference(a - h, b),
        reference(a, b + h) - reference(a, b - h),
    ]
    found = jax.jit(jax.grad(total))(jnp.array([a, b]))
    np.testing.assert_allclose(found, np.array(expected) / (2 * h), rtol=1e-6)


@pytest.mark.parametrize("solver", [modes.Newton(), optx.GradientDescent(0.3, 1e-6, 1e-6)])
def test_k_step_leaves_the_value_bit_identical(solver):
    def mode(theta, **adjoint):
        return optx.minimise(coupled, solver, jnp.ones(2), theta, **adjoint).value

    theta = jnp.array([0.5, 2.0])
    replayed, _ = jax.vjp(lambda theta: mode(theta, adjoint=modes.KStep(3)), theta)
    np.testing.assert_array_equal(replayed, mode(theta))


@pytest.mark.parametrize(
    ("k", "expected"), [(1, (-0.5, 0.0)), (2, (-1.0, 0.25)), (5, (-1.0, 0.25))]
)
def test_k_step_replays_the_solves_own_last_steps(k, expected):
    def second_iterate(theta, start):
        # Optimistix returns the point before its newest, so three calls give two steps.
        return optx.minimise(
            lambda x, theta: theta * x**2 / 2,
            optx.GradientDescent(1.0, 1e-9, 1e-9),
            start,
            theta,
            max_steps=3,
            adjoint=modes.KStep(k),
            throw=False,
        ).value

    assert jax.value_and_grad(second_iterate, (0, 1))(0.5, 1.0) == (0.25, expected)


def test_one_step_replays_an_optax_optimiser():
    optax = pytest.importorskip("optax")
    solver = optx.OptaxMinimiser(optax.sgd(1.0), 1e-9, 1e-9)

    def second_iterate(theta):
        options = {"max_steps": 2, "adjoint": modes.OneStep(), "throw": False}
        return optx.minimise(lambda x, a: a * x**2 / 2, solver, 1.0, theta, **options).value

    assert jax.value_and_grad(second_iterate)(0.5) == (0.25, -0.5)


def test_k_step_error_falls_with_k_for_gauss_newton():
    def slope(k):
        def mode(y):
            solver, adjoint = modes.GaussNewtonCG(), modes.KStep(k)
            return modes.minimise(
                lambda z, _: (z, y - z**2), 1.0, solver=solver, adjoint=adjoint
            ).value

        return jax.jit(jax.grad(mode))(4.0)

    assert slope(1) == pytest.approx(0.249444, abs=1e-6)
    assert slope(6) == pytest.approx(0.267261, abs=1e-6)


def test_a_solve_that_starts_at_the_mode_still_has_its_derivative():
    def mode(a):
        return modes.minimise(parabola, 0.5, a, adjoint=modes.KStep(3)).value

    assert jax.grad(mode)(2.0) == pytest.approx(-0.25)


def test_k_step_refuses_solvers_that_it_cannot_replay():
    with pytest.raises(TypeError, match="can't replay `BFGS`"):
        modes.minimise(quartic, 1.0, 4.0, solver=optx.BFGS(1e-8, 1e-8), adjoint=modes.OneStep())
    with pytest.raises(ValueError, match="positive integer"):
        modes.KStep(0)


def test_a_saddle_that_another_solver_accepts_fails():
    found = modes.minimise(quartic, 0.0, 4.0, solver=optx.BFGS(1e-8, 1e-8))
    assert found.status == Status.NOT_A_MINIMUM


def test_a_point_where_another_solver_merely_crawls_fails():
    found = modes.minimise(quartic, 3.0, 4.0, solver=optx.GradientDescent(1e-9, 1e-6, 1e-6))
    assert found.status == Status.NOT_CONVERGED


def test_aux_belongs_to_the_mode_and_has_its_derivative():
    def cube(y):
        return modes.minimise(lambda z, y: (quartic(z, y), z**3), 1.0, y, has_aux=True).aux

    np.testing.assert_allclose(jax.value_and_grad(cube)(4.0), [3.5**1.5, 1.5 * 3.5**0.5])


def spec(name, **fields):
    return make_dataclass(name, list(fields))(**fields)


def test_specifications_map_by_their_class_name():
    assert modes.to_optimistix_adjoint(spec("Implicit")) == modes.Implicit()
    assert modes.to_optimistix_adjoint(spec("Truncated", k=3)) == modes.KStep(3)
    checkpointed = modes.to_optimistix_adjoint(spec("RecursiveCheckpoint", checkpoints=7))
    assert checkpointed == optx.RecursiveCheckpointAdjoint(7)
    for name in ["Direct", "Backsolve"]:
        with pytest.raises(ValueError, match="`sensitivity=`"):
            modes.to_optimistix_adjoint(spec(name))
    with pytest.raises(ValueError, match="Unknown adjoint"):
        modes.to_optimistix_adjoint("implicit")
