import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from scipy import optimize

from numpyro_ode import Status, modes


@pytest.mark.parametrize("as_operators", [False, True])
def test_dual_step_equals_the_closed_form_and_the_primal_solve(linear, as_operators):
    def given(matrix):
        like = jax.ShapeDtypeStruct(matrix.shape[:1], matrix.dtype)
        return lx.FunctionLinearOperator(lambda v: matrix @ v, like) if as_operators else matrix

    def increment(y):
        h = linear.forward
        covariances = given(linear.prior_cov), given(linear.obs_cov)
        return modes.dual_solve(lambda v: h @ v, lambda w: w @ h, *covariances, y - h @ linear.mean)

    dual = linear.mean + increment(linear.y)
    primal = modes.minimise(linear.residuals, linear.mean, linear.y, solver=modes.GaussNewtonCG())
    np.testing.assert_allclose(dual, linear.mode, atol=1e-9)
    np.testing.assert_allclose(dual, primal.value, atol=1e-8)
    np.testing.assert_allclose(jax.jacrev(increment)(linear.y), linear.gain, atol=1e-9)


def test_unconverged_dual_solve_is_nan(linear):
    h = linear.forward
    found = modes.dual_solve(lambda v: h @ v, lambda w: w @ h, 1.0, 0.1, linear.y, max_steps=1)
    assert np.isnan(found).all()


def test_outer_loop_matches_scipy_where_whole_steps_overshoot(linear):
    def observe(x, _):
        return jnp.exp(linear.forward @ x / 3)

    y = np.array([40.0, 0.5, 3.0, 90.0, 1.0])
    root, noise = np.linalg.cholesky(linear.prior_cov), 0.5
    expected = optimize.least_squares(
        lambda u: np.r_[(np.exp(linear.forward @ root @ u / 3) - y) / noise, u],
        np.zeros(12),
        "3-point",
        ftol=1e-15,
        xtol=1e-15,
        gtol=1e-15,
    )
    found = modes.Assimilation(observe, y, jnp.zeros(12), linear.prior_cov, noise**2).mode()
    np.testing.assert_allclose(found.value, root @ expected.x, atol=1e-6)


def test_derivatives_take_the_exact_hessian_and_a_saddle_fails():
    def mode(y, background):
        found = modes.Assimilation(lambda z, _: z**2, y, background, 1.0, 1.0).mode()
        return found.value, found.status

    run = jax.jit(jax.value_and_grad(mode, has_aux=True))
    (value, status), slope = run(4.0, 1e-9)
    np.testing.assert_allclose([value, slope, status], [1.870829, 0.267261, 0], atol=1e-6)
    (value, status), slope = run(4.0, 0.0)
    assert status == Status.NOT_A_MINIMUM
    assert np.isnan([value, slope]).all()


def test_second_derivative_in_a_singular_background_covariance():
    y = jnp.array([1.0, 2.0])

    def covariance(angle):
        direction = jnp.array([jnp.cos(angle), jnp.sin(angle)])
        return jnp.outer(direction, direction)

    def found(angle):
        problem = modes.Assimilation(lambda x, _: x, y, jnp.zeros(2), covariance(angle), 0.5)
        return problem.mode().value[0]

    def closed_form(angle):
        return (covariance(angle) @ y)[0] / 1.5

    assert jax.jit(jax.hessian(found))(0.3) == pytest.approx(jax.hessian(closed_form)(0.3))


def test_mismatched_observations_are_refused():
    with pytest.raises(ValueError, match=r"`observe` gives shape \(2,\)"):
        modes.Assimilation(lambda x, _: x, jnp.zeros(3), jnp.zeros(2), 1.0, 1.0)
