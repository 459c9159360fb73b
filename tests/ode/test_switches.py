import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from numpyro_ode import Doses, ode
from numpyro_ode.ode.prepare import prepare


def integral(rate, args, end=10.0, **options):
    rhs = lambda t, y, args: rate(t, args)  # noqa: E731
    return ode.solve(rhs, 0.0, [end], args, **{"method": "tsit5"} | options).ys[0]


@pytest.mark.parametrize(
    ("rate", "times"),
    [
        (lambda t, y, a: jnp.where(t < a, 1.0, 2.0), [3]),
        (lambda t, y, a: 1.0 * (2 * (1 - t) / 4 >= -a), [7]),
        (lambda t, y, a: jnp.sum(jnp.heaviside(t - a * jnp.arange(1, 3), 0.5)), [3, 6]),
        (lambda t, y, a: jax.nn.relu(t - a) + abs(t - 1) + jnp.clip(t, 4, 5), [1, 3, 4, 5]),
        (lambda t, y, a: jax.lax.cond(y > 0, lambda: 1.0 * (t > a), lambda: 0.0), [3]),
        (lambda t, y, a: jnp.interp(t, jnp.array([1.0, a]), jnp.array([0.0, 1.0])), [1, 3]),
        (lambda t, y, a: 1.0 * (t < y) + (t * t < a) + (0 * t < a) + (a < 1), []),
    ],
)
def test_comparisons_with_time_become_breaks(rate, times):
    job = prepare(
        rate, 0.0, [1.0], 3.0, 0.0, None, None, None, "auto", "auto", None, None, None, None
    )
    found = job.problem.system.break_times(job.params)
    assert sorted(set(found[np.isfinite(found)].tolist())) == times


@pytest.mark.parametrize("mode", ["forward", "adjoint"])
def test_a_brief_pulse_at_an_estimated_time_is_seen_and_differentiated(mode):
    def area(x):
        start, length = x
        return integral(
            lambda t, _: jnp.where((t > start) & (t < start + length), t, 0), None, sensitivity=mode
        )

    value, gradient = jax.jit(jax.value_and_grad(area))(np.array([5.0, 0.001]))
    assert_allclose([value, *gradient], [0.0050005, 0.001, 5.001], rtol=1e-6)


def test_a_jump_keeps_its_derivative_when_a_dose_or_a_break_shares_its_time():
    def total(tau, lag):
        rate = lambda t, _: 2.0 * (t > tau)  # noqa: E731
        return integral(rate, None, breaks=[4.0], doses=Doses(3.0, 1.0, lag=lag))

    assert_allclose(jax.grad(total, (0, 1))(4.0, 1.0), [-2, 0], atol=1e-9)


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("knots", [4, 50])
def test_piecewise_inputs_are_integrated_exactly(linear, knots):
    generator = np.random.default_rng(knots)
    times, values = np.sort(generator.uniform(1, 9, knots)), generator.normal(size=knots)

    def solved(times, values):
        return integral(lambda t, fn: fn(t), ode.Piecewise(times, values, linear=linear))

    def exact(times, values):
        heights = (values[:-1] + values[1:]) / 2 if linear else values[:-1]
        return values[0] * times[0] + jnp.diff(times) @ heights + values[-1] * (10 - times[-1])

    results = (jax.jit(jax.value_and_grad(fn, (0, 1)))(times, values) for fn in (solved, exact))
    for ours, expected in zip(*map(jax.tree.leaves, results), strict=True):
        assert_allclose(ours, expected, rtol=1e-7, atol=1e-9)


def test_each_subject_may_have_its_own_ragged_input():
    weight = ode.Piecewise([[0, 1, 2], [0, 3, np.inf]], [[1, 2, 4], [1, 3, np.nan]], linear=True)
    solution = ode.solve(
        lambda t, y, w: w(t), 0.0, [4.0, 4.0], weight, subject=[0, 1], method="tsit5"
    )
    assert_allclose(solution.ys, [12.5, 9])


def test_knots_out_of_order_are_refused():
    with pytest.raises(ValueError, match="in order"):
        ode.Piecewise([2, 1], [0, 1])
    assert np.isnan(ode.Piecewise(jnp.array([2.0, 1.0]), [0, 1])(1.5))
