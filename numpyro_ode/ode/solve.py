"""`solve`: the states of an ODE at given times, differentiable in everything."""

from collections.abc import Callable
from functools import partial
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from numpyro_ode.ode import inputs
from numpyro_ode.ode.control import Tolerance
from numpyro_ode.ode.derivative import solve_rows
from numpyro_ode.ode.methods import choose_method
from numpyro_ode.ode.problem import Outcome, Problem, Stats
from numpyro_ode.ode.rows import sort_rows
from numpyro_ode.ode.system import BREAKS, EDGES, EVENTS, T0, Params, System, substitute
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
    ts: ArrayLike,
    args: PyTree = None,
    *,
    t0: ArrayLike = 0.0,
    subject: ArrayLike | None = None,
    breaks: ArrayLike | None = None,
    method: str | diffrax.AbstractSolver = "auto",
    sensitivity: str = "auto",
    rhs_jacobian: Any = None,
    rtol: float | None = None,
    atol: PyTree = None,
    max_steps: int | None = None,
) -> Solution:
    """Solve y' = rhs(t, y, args) from y(t0) = y0."""
    dtype = inputs.working_dtype(y0, ts, args, t0, breaks)
    ts, t0 = inputs.cast("ts", ts, dtype), inputs.cast("t0", t0, dtype)
    breaks = np.zeros(0) if breaks is None else breaks
    breaks = inputs.cast("breaks", breaks, dtype)
    y0 = jax.tree.map(partial(inputs.cast, "y0", dtype=dtype), y0)
    arguments = inputs.Arguments.split(args, dtype)
    population = subject is not None
    if ts.ndim != 1:
        raise ValueError(f"`ts` must be a vector of times, but its shape is {ts.shape}.")
    if t0.ndim > population or not 1 <= breaks.ndim <= 1 + population:
        raise ValueError(
            "`t0` must be a number and `breaks` a vector, each with one more leading axis at most "
            f"under `subject=`, but their shapes are {t0.shape} and {breaks.shape}."
        )
    if population:
        subject = inputs.check_subject(subject, ts)
        own = {"y0": y0, "args": arguments.arrays, "t0": t0}
        count = inputs.count_subjects(
            subject, own | ({"breaks": breaks} if breaks.ndim > 1 else {})
        )
    else:
        subject, count = np.zeros(ts.shape, np.int32), 1
    inputs.check_times(ts, t0, subject, breaks)

    states, tree = jax.tree.flatten(y0)
    arg_leaves = jax.tree.leaves(arguments.arrays)
    layout = inputs.Layout(tree, tuple(leaf.shape[population:] for leaf in states))
    if layout.size == 0:
        raise ValueError("`y0` is empty.")
    arg_types = tuple(
        jax.ShapeDtypeStruct(leaf.shape[population:], jax.dtypes.canonicalize_dtype(leaf.dtype))
        for leaf in arg_leaves
    )
    signature = inputs.Signature(layout, arguments, arg_types, dtype, [])
    system = System(
        signature.trace(rhs, lambda rates: [layout.ravel(rates)]), len(states), len(arg_leaves)
    )
    per_subject = (
        t0.ndim > 0,
        *[breaks.ndim > 1] * 3,
        *(population and leaf.ndim > 0 for leaf in (*states, *arg_leaves)),
        *(False for _ in signature.closed),
    )
    tolerance = inputs.choose_tolerance(rtol, atol, layout, dtype)
    problem = Problem(
        system, per_subject, choose_method(method, layout.size), sensitivity, max_steps or 10_000
    )
    params = (t0, None, None, breaks, *states, *arg_leaves, *signature.closed)
    return _solve(problem, layout, count if population else None, params, ts, subject, tolerance)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _solve(
    problem: Problem,
    layout: inputs.Layout,
    subjects: int | None,
    params: Params,
    ts: Array,
    subject: Array,
    tolerance: Tolerance,
) -> Solution:
    count = subjects or 1
    subject = subject.astype(jnp.int32) if subjects else jnp.zeros(len(ts), jnp.int32)
    times = lax.stop_gradient(params[BREAKS])
    events = jnp.argsort(times).astype(jnp.int32)
    params = substitute(params, [EDGES, EVENTS], [jnp.sort(times), events])
    if len(ts) == 0:
        zeros = jnp.zeros(count, jnp.int32)
        ys, status, stats = Outcome(
            jnp.zeros((0, layout.size), ts.dtype), zeros, Stats(*[zeros] * 3)
        )
    else:
        rows, places = sort_rows(ts, subject, jnp.broadcast_to(params[T0], count), params[EDGES])
        ys, status, stats = solve_rows(problem, params, rows, tolerance)
        ys = _nan_where((status != Status.OK)[rows.subject, None], ys)[places]
    solution = Solution(layout.unravel(ys), status, stats._asdict())
    if subjects:
        return solution
    return Solution(solution.ys, status[0], {name: n[0] for name, n in solution.stats.items()})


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
