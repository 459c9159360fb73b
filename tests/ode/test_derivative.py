import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.linalg import expm
from numpy.testing import assert_allclose

from numpyro_ode import ode
from numpyro_ode.ode.reverse import sweep

MIXES = ["".join(mix) for mix in itertools.product("fr", repeat=3)]


def slow_unless(quick, *values):
    return pytest.param(*values, marks=[] if values in quick else pytest.mark.slow)


def forward(fn):
    return lambda x: jax.jvp(fn, (x,), (1.0,))[1]


QUICK_MIXES = {("tsit5", "forward", "frr"), ("tsit5", "adjoint", "rfr"), ("bdf", "forward", "rrf")}


@pytest.mark.parametrize(
    ("method", "mode", "mix"),
    [
        slow_unless(QUICK_MIXES, "tsit5", mode, mix)
        for mode in ("forward", "adjoint")
        for mix in MIXES
    ]
    + [
        slow_unless(QUICK_MIXES, method, mode, "rrf")
        for method in ("auto", "rk45", "dopri8", "adams", "rosenbrock", "bdf")
        for mode in ("forward", "adjoint", "discrete")
    ],
)
def test_derivatives_are_right_to_third_order(method, mode, mix):
    def fn(k):
        rhs = lambda t, y, _: -k * y  # noqa: E731
        return ode.solve(rhs, 1.0, [2.0], method=method, sensitivity=mode).ys[0]

    for letter in mix:
        fn = forward(fn) if letter == "f" else jax.grad(fn)
    assert_allclose(jax.jit(fn)(0.5), -8 / np.e, rtol=3e-5)


@pytest.mark.parametrize("mode", ["forward", "adjoint"])
def test_second_derivatives_cover_every_pair_of_inputs(mode):
    def exact(x):
        k, y0, t0, t, tau = x
        return y0 / (1 + y0 * k * (tau - t0 + 2 * (t - tau)))

    def solved(x):
        k, y0, t0, t, tau = x
        rhs = lambda t, y, _: -jnp.where(t < tau, k, 2 * k) * y**2  # noqa: E731
        return ode.solve(rhs, y0, t[None], t0=t0, method="tsit5", sensitivity=mode, rtol=1e-8).ys[0]

    x = jnp.array([0.7, 1.3, 0.2, 2.0, 1.1])
    assert_allclose(jax.jit(jax.hessian(solved))(x), jax.hessian(exact)(x), rtol=1e-5, atol=1e-8)


TIMES = np.array([0.3, 1.0, 2.5])


def linear_loss(states):
    return jax.jit(jax.value_and_grad(lambda a, y0: jnp.sum(jnp.sin(states(a, y0))), (0, 1)))


EXPONENTIAL = linear_loss(lambda a, y0: jnp.stack([expm(a * t) @ y0 for t in TIMES]))
QUICK_LINEAR = {("auto", "auto"), ("rosenbrock", "adjoint"), ("adams", "discrete")}


@pytest.mark.parametrize(
    ("method", "mode"),
    [slow_unless(QUICK_LINEAR, "auto", "auto")]
    + [
        slow_unless(QUICK_LINEAR, method, mode)
        for method in ("tsit5", "dopri8", "adams", "rosenbrock", "bdf")
        for mode in ("forward", "adjoint", "discrete")
    ],
)
def test_random_linear_systems_agree_with_the_matrix_exponential(method, mode):
    options = {"method": method, "sensitivity": mode, "rtol": 1e-9}
    solved = linear_loss(lambda a, y0: ode.solve(lambda t, y, a: a @ y, y0, TIMES, a, **options).ys)

    @given(st.integers(0, 2**31), st.floats(0, 4 if method in ("auto", "rosenbrock", "bdf") else 1))
    def agrees(seed, decades):
        generator = np.random.default_rng(seed)
        a = generator.normal(size=(3, 3)) - np.diag([1, 1, 10**decades])
        y0 = generator.normal(size=3)
        for ours, exact in zip(
            *map(jax.tree.leaves, (solved(a, y0), EXPONENTIAL(a, y0))), strict=True
        ):
            assert_allclose(ours, exact, atol=1e-6 * (1 + np.abs(exact).max()))

    agrees()


def at_rest(a, mode="auto"):
    return ode.solve(lambda t, y, a: 1 - a.sum() - y, 1.0, [20.0], a, sensitivity=mode).ys[0]


def test_a_state_at_rest_has_its_gradient_in_a_hundred_parameters():
    assert "ode_derivative" in str(jax.make_jaxpr(jax.grad(at_rest))(np.zeros(100)))
    assert_allclose(jax.grad(at_rest)(np.zeros(100)), np.expm1(-20), rtol=1e-5)


def test_higher_derivatives_work_with_a_hundred_parameters():
    def fn(a):
        return ode.solve(lambda t, y, a: -a.mean() * y, 1.0, [2.0], a, method="tsit5").ys[0]

    hessian = jax.jit(jax.hessian(fn))(np.full(100, 0.5))
    assert_allclose(hessian, 4 / np.e / 100**2, rtol=1e-5)


def test_a_jacobian_of_many_rows_takes_one_solve():
    ts = np.linspace(0, 2, 50)
    fn = jax.jacrev(
        lambda a: ode.solve(lambda t, y, a: -a.mean() * y, 1.0, ts, a, method="tsit5").ys
    )
    assert "ode_derivative" not in str(jax.make_jaxpr(fn)(np.ones(40)))
    assert_allclose(jax.jit(fn)(np.ones(40))[:, 3], -ts * np.exp(-ts) / 40, rtol=1e-5)


@pytest.mark.parametrize("mode", ["adjoint", "discrete"])
def test_a_solve_longer_than_the_tape_is_recomputed_from_checkpoints(mode):
    ts = np.array([0.0, 100.0, 250.0, 400.0])

    def fn(w):
        rhs = lambda t, y, w: jnp.array([y[1], -(w**2) * y[0]])  # noqa: E731
        options = {"method": "tsit5", "sensitivity": mode, "rtol": 1e-9, "breaks": [120.0, 250.0]}
        solution = ode.solve(rhs, jnp.array([1.0, 0.0]), ts, w, **options)
        return solution.ys[:, 0].sum(), solution.stats["steps"]

    gradient, steps = jax.jit(jax.grad(fn, has_aux=True))(1.0)
    assert steps > 5 * sweep.TAPE_STEPS
    assert_allclose(gradient, -np.sum(ts * np.sin(ts)), rtol=1e-5)


def test_the_adjoint_does_not_stride_over_a_brief_episode():
    def fn(a):
        # The second state keeps the forward steps short where the first one gains a pulse.
        def rhs(t, y, a):
            return jnp.array([a * jnp.exp(-(((t - 37.3) / 0.1) ** 2)), jnp.cos(20 * t)])

        return ode.solve(
            rhs, jnp.array([1.0, 2.0]), [50.0], a, method="tsit5", sensitivity="adjoint"
        ).ys[0, 0]

    assert_allclose(jax.grad(fn)(1.0), 0.1 * np.sqrt(np.pi), rtol=1e-5)


@pytest.mark.parametrize("mode", ["forward", "adjoint"])
def test_vmap_and_grad_mix_with_shared_and_closed_over_inputs(mode):
    subject, ts = np.array([1, 0, 1]), np.array([1.0, 2.0, 0.5])

    def fn(shared, own):
        rhs = lambda t, y, k: -shared * k * y  # noqa: E731
        return ode.solve(
            rhs, 1.0, ts, own, subject=subject, method="tsit5", sensitivity=mode
        ).ys.sum()

    def exact(shared, own):
        return jnp.exp(-shared * own[subject] * ts).sum()

    def gradient(fn):
        batched = jax.vmap(fn, (0, None))
        return jax.grad(lambda *x: (batched(*x) ** 2).sum(), (0, 1))(
            np.array([0.5, 2.0]), np.array([1.0, 0.3])
        )

    for ours, expected in zip(jax.jit(lambda: gradient(fn))(), gradient(exact), strict=True):
        assert_allclose(ours, expected, rtol=1e-5)


@pytest.mark.parametrize(("method", "mode"), [("rosenbrock", "forward"), ("bdf", "adjoint")])
def test_a_failed_solve_gives_no_plausible_gradient(method, mode):
    def fn(a):
        return ode.solve(
            lambda t, y, a: a * y**2, 1.0, [1.0], a, method=method, sensitivity=mode
        ).ys[0]

    assert np.isnan(jax.jit(jax.value_and_grad(fn))(2.0)).all()
