import json

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import expm

from numpyro_ode import Status, ode
from numpyro_ode.ode.methods import choose_method
from numpyro_ode.ode.methods.inverse import shifted_inverse


def hires(y):
    flux = 280 * y[5] * y[7] - 1.81 * y[6]
    return [
        -1.71 * y[0] + 0.43 * y[1] + 8.32 * y[2] + 0.0007,
        1.71 * y[0] - 8.75 * y[1],
        -10.03 * y[2] + 0.43 * y[3] + 0.035 * y[4],
        8.32 * y[1] + 1.71 * y[2] - 1.12 * y[3],
        -1.745 * y[4] + 0.43 * y[5] + 0.43 * y[6],
        -280 * y[5] * y[7] + 0.69 * y[3] + 1.71 * y[4] - 0.43 * y[5] + 0.69 * y[6],
        flux,
        -flux,
    ]


STIFF = {
    "rober": lambda y: [
        -0.04 * y[0] + 1e4 * y[1] * y[2],
        0.04 * y[0] - 1e4 * y[1] * y[2] - 3e7 * y[1] ** 2,
        3e7 * y[1] ** 2,
    ],
    "vdpol": lambda y: [y[1], 1000 * (1 - y[0] ** 2) * y[1] - y[0]],
    "orego": lambda y: [
        77.27 * (y[1] + y[0] * (1 - 8.375e-6 * y[0] - y[1])),
        (y[2] - (1 + y[0]) * y[1]) / 77.27,
        0.161 * (y[0] - y[2]),
    ],
    "hires": hires,
}


@pytest.mark.parametrize("method", ["auto", "rosenbrock", "bdf"])
@pytest.mark.parametrize("name", STIFF)
def test_stiff_problems_match_the_published_answers(reference, method, name):
    problem = json.loads((reference / "stiff_ivp" / "data.json").read_text())[name]
    expected = json.loads((reference / "stiff_ivp" / "reference.json").read_text())["y_end"][name]
    y0, ts = np.array(problem["y0"], float), [problem["t_end"]]
    for rtol, accuracy in [(1e-9, 1e-6), (1e-6, 1e-3)]:
        solution = ode.solve(
            lambda t, y, _: STIFF[name](y), y0, ts, method=method, rtol=rtol, max_steps=50_000
        )
        assert_allclose(solution.ys[0], expected, rtol=accuracy)


def riccati(t, y, _):
    """Nonlinear and dependent on time, with the solution 1 / (2 + sin t)."""
    return -jnp.cos(t) * y**2


@pytest.mark.parametrize(
    ("method", "order"), [("tsit5", 5), ("rk45", 5), ("dopri8", 8), ("rosenbrock", 5)]
)
def test_one_step_methods_converge_at_their_order(method, order):
    solver = choose_method(method, 1).solver

    @jax.jit
    def error(h):
        end = diffrax.diffeqsolve(
            diffrax.ODETerm(riccati), solver, 0.0, 6.0, h, jnp.array([0.5])
        ).ys[0, 0]
        return abs(end - 1 / (2 + np.sin(6)))

    h = 1.0 if order == 8 else 0.125
    assert np.log2(error(h) / error(h / 4)) / 2 > order - 0.5


@pytest.mark.parametrize(("method", "order"), [("bdf", 5), ("adams", 8), ("rosenbrock", 5)])
def test_states_and_sensitivities_converge_at_the_highest_order(method, order):
    ts = np.linspace(1, 60, 50)

    def run(rtol):
        def states(a):
            solution = ode.solve(
                lambda t, y, a: a * riccati(t, y, None),
                0.5,
                ts,
                a,
                method=method,
                rtol=rtol,
                max_steps=50_000,
            )
            return solution.ys, solution.stats["steps"]

        ys, slopes, steps = jax.jvp(states, (1.0,), (1.0,), has_aux=True)
        exact = 1 / (2 + np.sin(ts))
        return np.log([steps, abs(ys - exact).max(), abs(slopes + np.sin(ts) * exact**2).max()])

    # At any one tolerance the errors may happen to cancel.
    runs = np.array([run(rtol) for rtol in np.logspace(-7, -12, 11)])
    assert -max(np.polyfit(runs[:, 0], runs[:, 1:], 1)[0]) > order - 0.7


@pytest.mark.parametrize("method", ["adams", "bdf"])
def test_a_multistep_method_goes_on_where_stability_limits_its_steps(method):
    rates, subject = np.geomspace(0.3, 10, 200), np.arange(200)

    def states(rates):
        ends, options = np.full(200, 100.0), {"subject": subject, "method": method}
        return ode.solve(lambda t, y, k: -k * y, 1.0, ends, rates, **options).ys

    ys, slopes = jax.jvp(states, (rates,), (np.ones(200),))
    assert_allclose(ys, np.exp(-100 * rates), atol=1e-10)
    assert_allclose(slopes, -100 * np.exp(-100 * rates), atol=1e-9)


@pytest.mark.parametrize(
    "solver", [ode.Rosenbrock(), ode.BDF(1e-8, 1e-10), ode.Adams(1e-8, 1e-10)], ids=type
)
def test_the_methods_run_under_diffeqsolve_in_either_direction(solver):
    @jax.jit
    def run(ts):
        controller = diffrax.PIDController(rtol=1e-8, atol=1e-10)
        y0, saveat = 1 / (2 + jnp.sin(ts[:1])), diffrax.SaveAt(ts=ts)
        return diffrax.diffeqsolve(
            diffrax.ODETerm(riccati),
            solver,
            ts[0],
            ts[-1],
            None,
            y0,
            saveat=saveat,
            stepsize_controller=controller,
        ).ys[:, 0]

    for ts in (np.linspace(0, 5, 7), np.linspace(5, 0, 7)):
        assert_allclose(run(ts), 1 / (2 + np.sin(ts)), rtol=1e-5)


@pytest.mark.parametrize("method", ["rosenbrock", "bdf"])
def test_output_between_the_long_steps_of_a_very_stiff_system_is_accurate(method):
    ts = np.linspace(0, 10, 200)
    ys = ode.solve(
        lambda t, y, _: -1e9 * (y - 2 - jnp.sin(t)) + jnp.cos(t), 2.0, ts, method=method
    ).ys
    assert_allclose(ys, 2 + np.sin(ts), rtol=1e-5)


def test_auto_changes_method_only_for_the_stiff_subjects():
    rates = np.array([0.5, 1e3, 1e8, 1e20])

    def states(k):
        rhs = lambda t, y, k: -k * (y - jnp.cos(t))  # noqa: E731
        solution = ode.solve(rhs, 0.0, np.full(4, 20.0), k, subject=np.arange(4))
        return solution.ys, solution.stats

    def exact(k):
        return (np.cos(20) + np.sin(20) / k - jnp.exp(-20 * k)) / (1 + k**-2)

    ys, slopes, stats = jax.jvp(states, (rates,), (rates,), has_aux=True)
    assert_allclose(ys, exact(rates), rtol=1e-5)
    assert_allclose(slopes, jax.jvp(exact, (rates,), (rates,))[1], rtol=1e-4, atol=1e-10)
    assert list(stats["stiff_steps"] > 0) == [False, True, True, True]


def test_auto_stays_explicit_on_a_long_oscillation():
    solution = ode.solve(lambda t, y, _: [y[1], -y[0]], np.array([1.0, 0.0]), [500.0])
    assert solution.stats["stiff_steps"] == 0
    assert_allclose(solution.ys[0, 0], np.cos(500), rtol=1e-4)


@pytest.mark.parametrize("method", ["auto", "rosenbrock"])
def test_a_large_stiff_system_has_its_gradient(method):
    n = 40
    matrix = n**2 * (np.eye(n, k=1) + np.eye(n, k=-1) - 2 * np.eye(n))
    y0 = np.linspace(0.5, 1, n)

    def total(source):
        return ode.solve(lambda t, y, s: matrix @ y + s, y0, [1.0], source, method=method).ys.sum()

    value, gradient = jax.jit(jax.value_and_grad(total))(np.ones(n))
    response = np.linalg.solve(matrix, expm(matrix) - np.eye(n)).sum(axis=0)
    assert_allclose(value, (expm(matrix) @ y0).sum() + response.sum(), rtol=1e-5)
    assert_allclose(gradient, response, rtol=1e-5)


def test_an_explicit_method_reports_a_stiff_system():
    solution = ode.solve(lambda t, y, _: -1e8 * (y - jnp.cos(t)), 0.0, [1.0], method="tsit5")
    assert solution.status == Status.MAX_STEPS


@pytest.mark.parametrize(
    "solver", [diffrax.Midpoint(), diffrax.Euler(), diffrax.Kvaerno3()], ids=type
)
def test_any_diffrax_solver_is_under_step_control(solver):
    ys = ode.solve(riccati, 0.5, [0.3, 1.0], method=solver).ys
    assert_allclose(
        ys, 1 / (2 + np.sin([0.3, 1.0])), rtol=5e-4 if solver.order(None) == 1 else 1e-5
    )


def test_small_matrices_are_inverted_with_pivoting():
    jacobians = np.random.default_rng(0).normal(size=(30, 5, 5)) * (1 - np.eye(5)) + 2 * np.eye(5)
    inverses = jax.lax.map(lambda jacobian: shifted_inverse(jacobian, 2.0), jacobians)
    assert_allclose(inverses, np.linalg.inv(2 * np.eye(5) - jacobians), rtol=1e-9, atol=1e-11)
