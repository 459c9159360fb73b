"""A whole solve over plain arrays: subjects one after another, writing into one array of rows."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float, Int

from numpyro_ode.ode.control import Tolerance, keep_sign
from numpyro_ode.ode.methods import Method
from numpyro_ode.ode.stepping import Cursor, Integrator, Step
from numpyro_ode.ode.system import BREAKS, T0, Params, Scalar, System, segment_of
from numpyro_ode.ode.tangent import Tangent
from numpyro_ode.status import Status


class Rows(NamedTuple):
    """The requested times, sorted by subject and then by time."""

    times: Float[Array, " rows"]
    subject: Int[Array, " rows"]
    starts: Int[Array, " subjects+1"]
    status: Int[Array, " subjects"]  # Whatever was wrong before any solving.


class Stats(NamedTuple):
    """Counts of steps, for each subject."""

    steps: Int[Array, " subjects"]
    rejected: Int[Array, " subjects"]
    stiff_steps: Int[Array, " subjects"]


class Outcome(NamedTuple):
    """The rows of a failed subject are all ones, so that no NaN meets a zero cotangent."""

    ys: Float[Array, "rows n ..."]
    status: Int[Array, " subjects"]
    stats: Stats


@dataclass(frozen=True)
class Problem:
    """All that is known of a solve before it is compiled."""

    system: System | Tangent
    per_subject: tuple[bool, ...]  # Which inputs have a leading subject axis.
    method: Method
    sensitivity: str
    max_steps: int

    def select(self, params: Params, subject: Array) -> Params:
        """One subject's inputs."""
        return tuple(
            take(leaf, subject) if own else leaf
            for leaf, own in zip(params, self.per_subject, strict=True)
        )

    def begin(
        self, params: Params, rows: Rows, tolerance: Tolerance, subject: Array
    ) -> tuple[Integrator, Cursor, Scalar]:
        """One subject's integrator, where it starts, and the time of its last row."""
        params = self.select(params, subject)
        t0, first, stop = params[T0], take(rows.starts, subject), take(rows.starts, subject + 1)
        until = jnp.where(stop > first, take(rows.times, stop - 1), t0)
        segmented = params[BREAKS].size > 0
        integrator = Integrator(self.system, params, self.method, tolerance, until - t0, segmented)
        cursor = Cursor.start(t0, self.system.initial(params), segment_of(t0, params), until - t0)
        given = take(rows.status, subject)
        status = jnp.where((given == Status.OK) & (stop > first), cursor.status, given)
        return integrator, cursor._replace(status=status), until


def take(array: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def put(array: Array, index: Array, value: Array) -> Array:
    """Unlike `.at[].set`, this never becomes a scatter, which XLA keeps out of compiled loops."""
    return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)


def one_at_a_time(fn: Any) -> Any:
    """On a CPU, make `vmap` a loop: in lockstep, every solve would pay for the slowest."""
    return sequential_vmap(fn) if jax.default_backend() == "cpu" else fn


@partial(jax.jit, static_argnums=0)
def integrate(problem: Problem, params: Params, rows: Rows, tolerance: Tolerance) -> Outcome:
    """Solve for every row. This is never differentiated: see `derivative`."""
    return one_at_a_time(partial(_integrate, problem))(params, rows, tolerance)


def _integrate(problem: Problem, params: Params, rows: Rows, tolerance: Tolerance) -> Outcome:
    def solve_subject(ys: Array, subject: Array) -> tuple[Array, tuple[Array, Stats]]:
        integrator, cursor, until = problem.begin(params, rows, tolerance, subject)
        stop = take(rows.starts, subject + 1)

        def write(record: tuple[Array, Array], step: Step) -> tuple[Array, Array]:
            def due(record: tuple[Array, Array]) -> Array:
                return step.accepted & (record[0] < stop) & (take(rows.times, record[0]) <= step.t1)

            def write_row(record: tuple[Array, Array]) -> tuple[Array, Array]:
                row, ys = record
                y = keep_sign(step.evaluate(take(rows.times, row)), step.start.gauge, tolerance)
                return row + 1, put(ys, row, y)

            return lax.while_loop(due, write_row, record)

        standing = Step(jnp.array(True), cursor, cursor.t, lambda _: cursor.y)
        record = write((take(rows.starts, subject), ys), standing)
        end, (_, ys) = integrator.run(cursor, until, problem.max_steps, write, record)
        end = end.fail(end.t < until, Status.MAX_STEPS)
        return ys, (end.status, Stats(end.steps, end.rejected, end.stiff_steps))

    state = jax.eval_shape(lambda: problem.system.initial(problem.select(params, jnp.int32(0))))
    ys = jnp.ones((len(rows.times), *state.shape), state.dtype)
    subjects = jnp.arange(len(rows.status), dtype=jnp.int32)
    ys, (status, stats) = lax.scan(solve_subject, ys, subjects)
    failed = (status != Status.OK)[rows.subject]
    return Outcome(jnp.where(failed.reshape(-1, *[1] * state.ndim), 1, ys), status, stats)
