"""`solve`: the states of an ODE at given times, differentiable in everything."""

from collections.abc import Callable
from functools import partial
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from numpyro_ode.ode import inputs, jacobians
from numpyro_ode.ode.control import Tolerance
from numpyro_ode.ode.dosing.doses import Design, Doses
from numpyro_ode.ode.dosing.steady import steady_levels
from numpyro_ode.ode.prepare import DEFAULT_T0, prepare, unpack_design
from numpyro_ode.ode.problem import Problem, Stats
from numpyro_ode.ode.signature import Layout
from numpyro_ode.ode.system import Params, substitute
from numpyro_ode.ode.tightening import settings_in_force
from numpyro_ode.ode.timeline import solve_at
from numpyro_ode.status import Status


class Solution(eqx.Module):
    """The result of `solve`. With `subject=`, all but `ys` have an entry for each subject."""

    ys: PyTree[Float[Array, "rows ..."]]
    """The state at each time, in the caller's order; NaN in every row of a failed subject."""
    status: Int[Array, "*subjects"]
    """A `Status`."""
    stats: dict[str, Int[Array, "*subjects"]]
    """`steps` tried, of which so many were `rejected`, and so many were `stiff_steps` of "auto"."""

    @property
    def ok(self) -> Bool[Array, "*subjects"]:
        return self.status == Status.OK


def solve(
    rhs: Callable[[Any, Any, Any], PyTree],
    y0: PyTree,
    ts: ArrayLike | Design,
    args: PyTree = None,
    *,
    t0: ArrayLike = DEFAULT_T0,
    subject: ArrayLike | None = None,
    doses: Doses | None = None,
    breaks: ArrayLike | None = None,
    method: str | diffrax.AbstractSolver = "auto",
    sensitivity: str = "auto",
    rhs_jacobian: jacobians.Jacobians = None,
    rtol: float | None = None,
    atol: PyTree = None,
    max_steps: int | None = None,
) -> Solution:
    """Solve y' = rhs(t, y, args) from y(t0) = y0, differentiably in everything.

    A solve that fails raises nothing: see `Solution.status`.

    Args:
        rhs: Returns the rate of change in the structure of `y0`. It may close over traced values.
        y0: An array, or a pytree of them.
        ts: The times to report, in any order, none before `t0`; or a table from `read_events`.
        args: A pytree that is passed on to `rhs`.
        subject: A zero-based index for each of `ts`. Every array in `y0`, `args` and `t0` then has
            a leading subject axis. Numbers are shared, and so is whatever `rhs` closes over.
        doses: Boluses, infusions, resets and steady states.
        breaks: Times at which `rhs` jumps; a row for each subject if they differ. Comparisons
            such as `t < tau` are found without this.
        method: "auto", "tsit5", "rk45", "dopri8" or "adams"; for stiff systems, "rosenbrock" or
            "bdf"; or any diffrax solver.
        sensitivity: "auto", "forward", "adjoint" or "discrete".
        rhs_jacobian: d rhs / dy as a function of (t, y, args), or a pair of that and d rhs / d args
            in which either may be None. Each has the layout of `jax.jacobian`.
        rtol: The relative error allowed in a step, in states and derivatives alike: 1e-6.
        atol: The absolute error allowed, as a number or in the shape of the state. By default it
            is `rtol` times a millionth of each state's own peak, whatever its units.
        max_steps: For each subject: 10,000, and more for many events or rows or a tight `rtol`.
    """
    ts, t0, subject, doses = unpack_design(ts, t0, subject, doses)
    rtol, atol, max_steps = settings_in_force(rtol, atol, max_steps)
    job = prepare(
        *(rhs, y0, ts, args, t0, subject, doses, breaks),
        *(method, sensitivity, rhs_jacobian, rtol, atol, max_steps),
    )
    solution, comparison = _solve(
        job.problem,
        job.signature.layout,
        job.subjects,
        job.params,
        job.ts,
        job.subject,
        job.tolerance,
    )
    if comparison is not None and not inputs.is_traced(comparison) and comparison.wrong:
        raise ValueError(jacobians.describe(comparison, job.signature))
    return solution


@partial(jax.jit, static_argnums=(0, 1, 2))
def _solve(
    problem: Problem,
    layout: Layout,
    subjects: int | None,
    params: Params,
    ts: Array,
    subject: Array,
    tolerance: Tolerance,
) -> tuple[Solution, jacobians.Comparison | None]:
    system, comparison = problem.system.base, None
    status = jnp.zeros(subjects or 1, jnp.int32)
    ys, stats = jnp.zeros((0, layout.size), ts.dtype), Stats(status, status, status)
    if len(ts) > 0:
        if system.dosing is not None and params[system.dosing.place("levels")].size > 0:
            levels, status = steady_levels(problem, params, tolerance)
            params = substitute(params, [system.dosing.place("levels")], [levels])
        subject = subject.astype(jnp.int32) if subjects else jnp.zeros(len(ts), jnp.int32)
        (ys, status, stats), rows, places, params = solve_at(
            problem, params, ts, subject, tolerance, status
        )
        if system.state_jacobian or system.args_jacobian:
            comparison = jacobians.compare(problem, params, rows, ys)
            status = jnp.where(comparison.wrong, Status.WRONG_JACOBIAN, status).astype(jnp.int32)
        ys = _nan_where((status != Status.OK)[rows.subject, None], ys[:, : layout.size])[places]
    if not subjects:
        status, stats = jax.tree.map(lambda counts: counts[0], (status, stats))
    return Solution(layout.unravel(ys), status, stats._asdict()), comparison


@jax.custom_jvp
def _nan_where(failed: Array, ys: Array) -> Array:
    """NaN in the failed rows, and in each derivative that depends on them, but in no other."""
    return jnp.where(failed, jnp.nan, ys)


@_nan_where.defjvp
def _nan_where_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    def spoil(_: Any, change: Array) -> Array:
        return jnp.where(primals[0] & (change != 0), jnp.nan, change)

    # Multiplying by NaN would spoil a zero too. This is JAX's public way to a custom linear map.
    change = lax.custom_linear_solve(lambda x: x, tangents[1], spoil, symmetric=True)
    return _nan_where(*primals), change
