"""From the arguments of `solve` to a problem over plain arrays."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import diffrax
import jax
import numpy as np
from jaxtyping import Array, PyTree

from numpyro_ode.ode import inputs, subjects
from numpyro_ode.ode.control import Tolerance
from numpyro_ode.ode.derivative import SENSITIVITIES
from numpyro_ode.ode.dosing.doses import Design, Doses
from numpyro_ode.ode.dosing.tables import tabulate
from numpyro_ode.ode.jacobians import Jacobians, trace_jacobians
from numpyro_ode.ode.methods import choose_method
from numpyro_ode.ode.mistakes import check_rhs
from numpyro_ode.ode.problem import Problem
from numpyro_ode.ode.settings import choose_max_steps, choose_tolerance
from numpyro_ode.ode.signature import Arguments, Layout, Signature
from numpyro_ode.ode.system import EDGES, EVENTS, T0, Params, System


class _Unset(float):
    """A number that the caller did not write, and that so gives way to a table's own."""


DEFAULT_T0: float = _Unset()


@dataclass(frozen=True)
class Prepared:
    problem: Problem
    signature: Signature
    subjects: int | None
    params: Params
    ts: Array
    subject: Array
    tolerance: Tolerance


def unpack_design(ts: Any, t0: Any, subject: Any, doses: Any) -> tuple[Any, Any, Any, Doses | None]:
    """`ts`, `t0`, `subject` and `doses`, whether they came apart or as one `Design`."""
    if hasattr(ts, "columns"):
        raise TypeError("`ts` is a data frame. Read it with `read_events`, or pass one column.")
    if not isinstance(ts, Design):
        return ts, 0.0 if t0 is DEFAULT_T0 else t0, subject, doses
    if subject is not None:
        raise ValueError("The table in the place of `ts` holds the subjects: leave out `subject`.")
    return (
        ts.ts,
        ts.t0 if t0 is DEFAULT_T0 else t0,
        ts.subject,
        ts.doses if doses is None else doses,
    )


def prepare(
    rhs: Callable[[Any, Any, Any], PyTree],
    y0: PyTree,
    ts: Any,
    args: PyTree,
    t0: Any,
    subject: Any,
    doses: Doses | None,
    breaks: Any,
    method: str | diffrax.AbstractSolver,
    sensitivity: str,
    rhs_jacobian: Jacobians,
    rtol: float | None,
    atol: PyTree,
    max_steps: int | None,
) -> Prepared:
    check_rhs(rhs)
    if sensitivity not in SENSITIVITIES:
        names = ", ".join(map(repr, SENSITIVITIES))
        raise ValueError(f"`sensitivity` must be one of {names}, not {sensitivity!r}.")
    if not isinstance(doses, Doses | None):
        raise TypeError(f"`doses` must be a `Doses`, not {type(doses).__name__}.")
    dtype = inputs.working_dtype(y0, ts, args, t0, breaks)
    ts, t0 = inputs.cast("ts", ts, dtype), inputs.cast("t0", t0, dtype)
    breaks = inputs.cast("breaks", np.zeros(0) if breaks is None else breaks, dtype)
    y0 = jax.tree.map(partial(inputs.cast, "y0", dtype=dtype), y0)
    arguments, population = Arguments.split(args, dtype), subject is not None
    inputs.check_ranks(ts, t0, breaks, population)
    count = None
    if population:
        subject = inputs.check_subject(subject, ts)
        own = {"y0": y0, "args": arguments.arrays, "t0": t0}
        own |= {"breaks": breaks} if breaks.ndim > 1 else {}
        count = inputs.count_subjects(subject, own, 1 if doses is None else doses.least_subjects)
    else:
        subject = np.zeros(ts.shape, np.int32)
    inputs.check_times(ts, t0, subject, breaks)

    states, tree = jax.tree.flatten(y0)
    layout = Layout(tree, tuple(leaf.shape[population:] for leaf in states))
    if layout.size == 0:
        raise ValueError("`y0` is empty.")
    chosen, tolerance = (
        choose_method(method, layout.size),
        choose_tolerance(rtol, atol, layout, dtype),
    )
    signature = Signature.of(layout, arguments, dtype, population)
    system = _trace_system(rhs, rhs_jacobian, signature)
    own_leaves = [*states, *jax.tree.leaves(arguments.arrays)]
    params: list[Any] = [t0, None, None, breaks, *own_leaves, *signature.closed]
    flags = [t0.ndim > 0, False, False, breaks.ndim > 1]
    flags += [population and leaf.ndim > 0 for leaf in own_leaves] + [False] * len(signature.closed)

    events, timing = breaks.shape[-1] + system.switch_count, set(system.timing)
    if doses is not None and doses.shape[-1] > 0:
        dosing, leaves = tabulate(doses, layout, count, t0, len(params))
        system = replace(system, dosing=dosing)
        params += [leaf.array for leaf in leaves]
        flags += [leaf.per_subject for leaf in leaves]
        events, timing = events + dosing.count(tuple(params)), timing | dosing.inputs | {T0}
        tolerance = tolerance.padded(len(dosing.infused))
    flags[EDGES] = flags[EVENTS] = any(flags[i] for i in timing)
    params[EDGES] = params[EVENTS] = np.zeros((count or 1, 0) if flags[EDGES] else 0, np.int32)

    max_steps = choose_max_steps(max_steps, tolerance, events, len(ts) // (count or 1))
    problem = Problem(system, tuple(flags), chosen, sensitivity, max_steps, _most_rows(subject))
    return Prepared(problem, signature, count, tuple(params), ts, subject, tolerance)


def _most_rows(subject: Any) -> int:
    if not subjects.in_lockstep():
        return 0
    return (
        len(subject) if inputs.is_traced(subject) else int(np.bincount(subject, minlength=1).max())
    )


def _trace_system(rhs: Callable, rhs_jacobian: Jacobians, signature: Signature) -> System:
    layout = signature.layout
    traced = signature.trace(rhs, lambda rates: [layout.ravel(rates)])
    jacobians = trace_jacobians(rhs_jacobian, signature)
    switches = signature.trace_switches(traced)
    return System(
        traced, layout.size, len(layout.shapes), len(signature.arg_types), *jacobians, switches
    )
