import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from numpyro_ode import Status, ode
from numpyro_ode.ode import problem


def decay(t, y, k):
    return -k * y


def solve(*args, **options):
    return ode.solve(*args, **{"method": "tsit5"} | options)


def test_states_and_arguments_may_be_pytrees_with_anything_in_them():
    def rhs(t, y, args):
        rate = args["rates"][args["index"]] if args["mode"] == "on" else 0.0
        return {"b": -rate * y["b"], "a": (jnp.ones((2, 1)),)}

    args = {"rates": np.array([1.0, 2.0]), "index": np.array(1), "mode": "on"}
    y0 = {"b": 3, "a": (np.zeros((2, 1)),)}
    ys = solve(rhs, y0, pd.Series([1, 2]), args, atol={"b": 1e-12, "a": None}).ys
    assert_allclose(ys["b"], 3 * np.exp([-2, -4]), rtol=1e-5)
    assert_allclose(ys["a"][0][:, 1, 0], [1, 2])


def test_no_times_give_no_rows():
    assert solve(decay, np.ones(3), [], 1.0).ys.shape == (0, 3)


def test_a_new_closure_of_the_same_equations_compiles_nothing_and_is_never_stale():
    def at(k):
        return solve(lambda t, y, _: -k * y, 1.0, [1.0]).ys[0]

    assert_allclose(at(np.array([1.0]).reshape(())), np.exp(-1), rtol=1e-5)
    assert_allclose(at(jnp.array(3.0)), np.exp(-3), rtol=1e-5)
    compilations = []
    listener = lambda event, *_, **__: compilations.append("backend_compile" in event)  # noqa: E731
    k = jnp.array(2.0)
    jax.monitoring.register_event_duration_secs_listener(listener)
    value = at(k)
    jax.monitoring.unregister_event_duration_listener(listener)
    assert not any(compilations)
    assert_allclose(value, np.exp(-2), rtol=1e-5)


def test_only_the_differentiated_inputs_cost_columns(monkeypatch):
    shapes, integrate = [], problem._integrate

    def spy(problem, params, *rest):
        shapes.append(problem.state_type(params).shape)
        return integrate(problem, params, *rest)

    def total(y0, k, closed):
        rhs = lambda t, y, k: -k.sum() * closed.sum() * y  # noqa: E731
        return solve(rhs, y0, np.ones(7), k, subject=np.arange(7)).ys.sum()

    monkeypatch.setattr(problem, "_integrate", spy)
    for argnums in (0, 1, 2, (0, 1, 2)):
        jax.eval_shape(jax.grad(total, argnums), np.ones((7, 2)), np.ones((7, 3)), np.ones(4))
    assert set(shapes) == {(2,), (2, 3), (2, 4), (2, 5), (2, 10)}


def test_a_subject_takes_its_own_steps():
    rhs = lambda t, y, w: jnp.cos(w * t)  # noqa: E731
    together = solve(rhs, 1.0, [9.0, 9.0], np.array([0.1, 30.0]), subject=[0, 1]).stats["steps"]
    assert together[0] == solve(rhs, 1.0, [9.0], 0.1).stats["steps"] < together[1] / 10


def test_a_state_that_is_only_rounding_error_does_not_stall_the_solve():
    def rhs(t, y, _):
        return [-y[0], (0.1 * y[0] + 0.2 * y[0]) - 0.3 * y[0]]

    solution = solve(rhs, np.array([1.0, 0.0]), [5.0])
    assert solution.stats["steps"] < 200
    assert_allclose(solution.ys[0], [np.exp(-5), 0], rtol=1e-5, atol=1e-14)


def test_float32_stays_float32_and_says_where_it_falls_short():
    one = np.float32(1)
    value, slope = jax.value_and_grad(lambda k: solve(decay, one, one[None], k).ys[0])(one)
    assert value.dtype == slope.dtype == np.float32
    assert_allclose([value, -slope], np.exp(-1), rtol=1e-4)
    with pytest.warns(UserWarning, match="float32 cannot reach"):
        solve(decay, one, one[None], one, rtol=1e-10)
    times = np.float32(1.7e9) + np.array([0, 10], np.float32)
    with pytest.raises(ValueError, match="too large for float32"):
        solve(decay, one, times, one, t0=times[0])
    status = jax.jit(lambda ts: solve(decay, one, ts, one, t0=ts[0]).status)(times)
    assert status == Status.BAD_TIMES


def test_a_stiff_gradient_is_right_with_float64_off():
    with jax.enable_x64(False):
        gradient = jax.grad(
            lambda k: ode.solve(lambda t, y, k: 1e6 * (k * t - y), 0.0, [2.0], k).ys[0]
        )(1.0)
    assert gradient.dtype == np.float32
    assert_allclose(gradient, 2, rtol=1e-4)


def test_traced_mistakes_and_bad_values_give_a_status():
    status = jax.jit(lambda k, subject: solve(decay, 1.0, [1.0, 1.0], k, subject=subject).status)
    assert list(status(np.array([1.0, np.nan]), np.array([0, 1]))) == [Status.OK, Status.NOT_FINITE]
    assert Status.BAD_SUBJECT in status(np.ones(2), np.array([0, 2]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ts": [1.0, np.nan]}, r"ts\[1\] = nan is NaN"),
        ({"ts": [-1.0]}, "before `t0`"),
        ({"ts": 1.0}, "must be a vector"),
        ({"rhs": lambda t, y, k: y[:1]}, "same structure and shape"),
        ({"y0": [1.0, 2.0], "rhs": lambda t, y, k: jnp.array(y)}, "give `y0` as `jnp.array"),
        ({"y0": np.zeros(0)}, "`y0` is empty"),
        ({"subject": [0, 1]}, "one entry for each of `ts`"),
        ({"subject": [2]}, r"jnp.broadcast_to\(y0, \(3, 2\)\)"),
        ({"subject": [-1]}, "negative"),
        ({"subject": ["a"]}, "factorize"),
        ({"subject": [1], "rhs": lambda t, y, k: y[0]}, "sees one subject's slice"),
        ({"breaks": [np.nan]}, "`breaks` has a NaN"),
        ({"method": "lsoda"}, "'rosenbrock', 'bdf'"),
        ({"method": diffrax.KenCarp3()}, "several terms"),
        ({"method": "bdf", "y0": np.ones(20_000)}, "at most 10000 states"),
        ({"sensitivity": "reverse"}, "'adjoint'"),
        ({"rtol": 0}, "`rtol` must lie"),
        ({"atol": [1.0, 1.0, 1.0]}, "shape of the state"),
        ({"atol": -1.0}, "not negative"),
        ({"max_steps": 0}, "`max_steps` must be"),
    ],
)
def test_a_mistake_is_named(change, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        ode.solve(**{"rhs": decay, "y0": np.ones(2), "ts": [1.0], "args": 1.0} | change)
