import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from numpyro_ode import Status, ode


@jax.custom_jvp
def opaque(x):
    """The identity, with a derivative that is useless."""
    return x


opaque.defjvps(lambda dx, *_: dx * jnp.nan)


@pytest.mark.parametrize(
    ("method", "mode"), [("tsit5", "forward"), ("rosenbrock", "adjoint"), ("bdf", "discrete")]
)
def test_every_mode_uses_the_jacobians_and_autodiff_for_the_closure(method, mode):
    def end(k, closed):
        def rhs(t, y, args):
            return -closed * y - opaque(args["k"] * y)

        jacobians = (
            lambda t, y, args: -closed - args["k"],
            lambda t, y, args: {"k": -y, "n": None},
        )
        options = {"method": method, "sensitivity": mode, "rhs_jacobian": jacobians}
        return ode.solve(rhs, 1.0, [1.0], {"k": k, "n": np.array(3)}, **options).ys[0]

    assert_allclose(jax.jit(jax.grad(end, (0, 1)))(0.7, 0.3), -1 / np.e, rtol=2e-5)


def chain(t, y, k):
    return [-k[0] * y[0], k[0] * y[0] - k[1] * y[1] ** 2]


def run(jacobians):
    return ode.solve(
        chain, np.array([1.0, 0.0]), [1.0, 2.0], np.ones(2), rhs_jacobian=jacobians, method="tsit5"
    )


def test_a_wrong_entry_is_named_even_if_it_is_right_at_the_start():
    def wrong(t, y, k):
        return [[-k[0], 0], [k[0], -k[1] * y[1]]]

    with pytest.raises(ValueError, match=r"d rhs\[1\] / d y\[1\] = .* at t = "):
        run(wrong)
    solution = jax.jit(lambda: run(wrong))()
    assert solution.status == Status.WRONG_JACOBIAN
    assert np.isnan(solution.ys).all()
    with pytest.raises(
        ValueError, match=r"d rhs\[1\] / d args\[0\] = -1 at t = 0, but .* gives 1\."
    ):
        run((None, lambda t, y, k: [[-y[0], 0], [-(y[0] ** 9), -(y[1] ** 2)]]))


def test_jacobians_in_the_layout_of_jax_are_accepted():
    def rhs(t, y, args):
        return {"x": -args[0] * y["x"] + y["z"] @ args[1], "z": -y["z"] * y["x"]}

    y0, args = {"x": 1.0, "z": np.zeros(2)}, (1.0, np.ones(2))
    jacobians = (jax.jacobian(rhs, 1), jax.jacobian(rhs, 2))
    ys = ode.solve(rhs, y0, [1.0], args, rhs_jacobian=jacobians, method="rosenbrock").ys
    assert_allclose(ys["x"], np.exp(-1), rtol=1e-5)


def test_a_jacobian_of_the_wrong_form_is_refused():
    with pytest.raises(ValueError, match=r"shape \(2, 2\), not \(2,\)"):
        run(lambda t, y, k: y)
    with pytest.raises(TypeError, match="must be a function"):
        run(np.eye(2))
