"""Small problems that defeat careless solvers, for every method and mode.

They are subjects of one population, so that each method and mode compiles once.
"""

from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from numpyro_ode import Status, ode

EQUATIONS = {
    "decay": lambda t, y, a, b: (-a * y[0], 0.0),
    "at rest": lambda t, y, a, b: (1 - a - y[0], 0.0),
    "square": lambda t, y, a, b: (a * y[0] ** 2, 0.0),
    "root": lambda t, y, a, b: (-a * y[0] ** 1.5, 0.0),
    "power": lambda t, y, a, b: (y[1] ** a, 1.0),
    # Rounding hides the comparison, so that only the declared break reveals the jump.
    "switch": lambda t, y, a, b: ((a - jnp.clip(jnp.floor(t / b), 0, 1)) * y[0], 0.0),
}


class Case(NamedTuple):
    equation: str
    a: float
    y0: float
    times: tuple
    t0: float = 0.0
    x0: float = 0.0
    b: float = np.inf


CASES = {
    "at rest": Case("at rest", 0, 1, (20,)),
    "at zero": Case("decay", -1, 0, (10,)),
    "unsorted": Case("decay", 1, 1, (2, 0, 0.5, 0, 2)),
    "no time": Case("decay", 1, 1, (0,)),
    "plain": Case("decay", 1, 1, (1,)),
    "brief": Case("decay", 1e11, 1, (1e-11,)),
    "slow": Case("decay", 1e-9, 1, (1e9,)),
    "tiny": Case("decay", 1, 1e-12, (1,)),
    "huge": Case("decay", 1, 1e12, (1,)),
    "grows": Case("square", 0.5, 1, (1,)),
    "blows up": Case("square", 2, 1, (1,)),
    "shrinks": Case("square", -1, 1, (1,)),
    "root": Case("root", 1, 1, (10,)),
    "power": Case("power", 0.5, 0, (1,)),
    "vanishes": Case("decay", 1, 1, tuple(range(21, 101))),
    "NaN time": Case("decay", 1, 1, (np.nan,)),
    "early time": Case("decay", 1, 1, (1,), t0=2),
    "unobserved": Case("decay", 1, 1, ()),
    "switch": Case("switch", 0.5, 1, (2,), b=1),
}
FAILING = {"blows up", "NaN time", "early time"}
METHODS = ["auto", "tsit5", "rk45", "dopri8", "adams", "rosenbrock", "bdf"]
QUICK = {(method, "forward") for method in METHODS if method != "tsit5"} | {
    ("auto", "adjoint"),
    ("bdf", "adjoint"),
    ("auto", "discrete"),
    ("bdf", "discrete"),
}
SETTINGS = [
    pytest.param(
        (method, mode),
        id=f"{method}-{mode}",
        marks=[] if (method, mode) in QUICK else pytest.mark.slow,
    )
    for method in [*METHODS, "Bosh3", "Kvaerno5"]
    for mode in ("forward", "adjoint", "discrete")
]


def rhs(t, y, args):
    number, a, b = args
    branches = [lambda *x, f=f: jnp.array(f(*x)) for f in EQUATIONS.values()]
    return jax.lax.switch(number, branches, t, y, a, b)


@pytest.fixture(scope="module", params=SETTINGS)
def results(request):
    """For each case: its rows, its status, and the gradient of the sum of its rows."""
    method, mode = request.param
    method = method if method in METHODS else getattr(diffrax, method)()
    names, cases = list(CASES), list(CASES.values())
    subject = np.repeat(np.arange(len(cases)), [len(case.times) for case in cases])
    # Interleave the subjects, keeping each one's rows in their order.
    mixed = np.argsort(
        np.concatenate([np.arange(len(case.times)) for case in cases]), kind="stable"
    )
    subject, ts = subject[mixed], np.concatenate([case.times for case in cases])[mixed]
    numbers = np.array([list(EQUATIONS).index(case.equation) for case in cases])
    inputs = {
        key: np.array([getattr(case, key) for case in cases], float)
        for key in ("a", "y0", "x0", "t0", "b")
    }

    def total(inputs, ts):
        y0 = jnp.stack([inputs["y0"], inputs["x0"]], axis=1)
        args = (numbers, inputs["a"], jnp.minimum(inputs["b"], 1e9))
        solution = ode.solve(
            rhs, y0, ts, args, t0=inputs["t0"], subject=subject, breaks=inputs["b"][:, None],
            method=method, sensitivity=mode,
        )  # fmt: skip
        return jnp.nansum(solution.ys[:, 0]), solution

    (gradient, slopes), solution = jax.jit(jax.grad(total, (0, 1), has_aux=True))(inputs, ts)
    return {
        name: {key: values[i] for key, values in gradient.items()}
        | {
            "y": solution.ys[subject == i, 0],
            "t": slopes[subject == i],
            "status": solution.status[i],
        }
        | {"implicit": request.param[0] in ("rosenbrock", "bdf", "Kvaerno5")}
        for i, name in enumerate(names)
    }


def check(result, **expected):
    assert result["status"] == Status.OK
    for key, value in expected.items():
        assert_allclose(result[key], value, rtol=3e-5, err_msg=key)


def test_a_state_at_rest_still_has_its_derivative(results):
    check(results["at rest"], y=1, a=np.expm1(-20))


def test_a_state_at_zero_still_has_its_derivative(results):
    check(results["at zero"], y=0, y0=np.exp(10))


def test_rows_come_in_the_order_asked(results):
    check(results["unsorted"], y=np.exp([-2, 0, -0.5, 0, -2]))


def test_a_solve_of_no_length_has_derivatives(results):
    check(results["no time"], y=1, y0=1, t=-1, t0=1)


def test_times_are_differentiable(results):
    check(results["plain"], t0=np.exp(-1), t=-np.exp(-1))


def test_units_do_not_matter(results):
    for name in ("brief", "slow", "tiny", "huge"):
        case = CASES[name]
        check(results[name], y=case.y0 / np.e, y0=1 / np.e, a=-case.y0 / np.e / case.a)


def test_one_subject_fails_alone(results):
    check(results["grows"], y=2, a=4)
    check(results["shrinks"], y=0.5, a=0.25)
    assert results["blows up"]["status"] in (Status.STEP_TOO_SMALL, Status.MAX_STEPS)
    assert np.isnan(results["blows up"]["y"]).all()


def test_a_trial_step_out_of_the_domain_leaves_no_nan(results):
    check(results["root"], y=1 / 36, a=-10 / 216)


def test_an_infinite_slope_at_the_start_leaves_no_nan(results):
    if results["power"]["implicit"] and results["power"]["status"] != Status.OK:
        assert np.isnan(results["power"]["y"]).all()
    else:
        check(results["power"], y=2 / 3, a=-4 / 9, x0=1)


def test_a_vanishing_state_stays_positive(results):
    result = results["vanishes"]
    assert result["status"] == Status.OK
    assert np.all(result["y"] >= 0)
    assert_allclose(result["y"], np.exp(-np.arange(21, 101)), atol=1e-10)
    assert abs(result["a"]) < 1e-6


def test_bad_traced_times_give_a_status(results):
    for name in ("NaN time", "early time"):
        assert results[name]["status"] == Status.BAD_TIMES
        assert np.isnan(results[name]["y"]).all()


def test_a_subject_with_no_rows_costs_nothing(results):
    check(results["unobserved"], a=0, y0=0)


def test_a_declared_break_is_differentiable(results):
    check(results["switch"], y=1, a=2, b=1)
