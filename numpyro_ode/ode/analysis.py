"""Objectives along a trajectory, the sensitivity matrix, and the propagation of uncertainty."""

import math
from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from numpyro_ode.indexing import unpack
from numpyro_ode.ode import inputs
from numpyro_ode.ode.dosing.doses import Design
from numpyro_ode.ode.jacobians import Jacobian, as_pair
from numpyro_ode.ode.mistakes import check_rhs
from numpyro_ode.ode.signature import Arguments
from numpyro_ode.ode.solve import solve

type Rhs = Callable[[Any, Any, Any], PyTree]


def objective(
    rhs: Rhs,
    y0: PyTree,
    t1: ArrayLike,
    args: PyTree = None,
    *,
    terminal: Callable[[Any, Any], ArrayLike] | None = None,
    running: Callable[[Any, Any, Any], ArrayLike] | None = None,
    **options: Any,
) -> Float[Array, ""]:
    """terminal(y(t1), args) plus the integral of running(t, y, args) from `t0` to `t1`.

    `jax.grad` of it uses the mode that `sensitivity=` names. The integral is under the same step
    control as the state. `options` are those of `solve`, for one subject. A failure gives NaN.
    """
    check_rhs(rhs)
    if terminal is None and running is None:
        raise ValueError("An objective needs a `terminal` term, a `running` term, or both.")
    if options.get("subject") is not None or np.ndim(t1) != 0:
        raise ValueError(
            "An objective is of one solve, up to one time `t1`. Use `jax.vmap` for more."
        )
    ts: Any = inputs.as_array(t1)[None] if eqx.is_array(t1) else [t1]
    if running is None:
        end, total = jax.tree.map(lambda y: y[0], solve(rhs, y0, ts, args, **options).ys), 0.0
    else:
        doses = options.get("doses")
        if doses is not None and {"reset", "steady_state"} & doses.columns.keys():
            raise ValueError(
                "A `running` term cannot be integrated across a reset or a steady state."
            )

        def cost(t: Array, y: PyTree, args: PyTree) -> Array:
            return _scalar("running", running(t, y, args))

        def extended(t: Array, state: tuple, args: PyTree) -> tuple:
            rates = rhs(t, state[0], args)
            is_array = eqx.is_array(state[0])
            return jnp.asarray(rates) if is_array else rates, cost(t, state[0], args)

        options["rhs_jacobian"] = _extend(cost, *as_pair(options.get("rhs_jacobian")))
        options["atol"] = None if options.get("atol") is None else (options["atol"], None)
        end, total = jax.tree.map(
            lambda y: y[0], solve(extended, (y0, 0.0), ts, args, **options).ys
        )
    failed = jnp.isnan(jax.tree.leaves(end)[0]).any()
    value = total if terminal is None else total + _scalar("terminal", terminal(end, args))
    return value + jnp.where(failed, jnp.nan, 0)


def _scalar(name: str, value: ArrayLike) -> Array:
    if jnp.shape(value) != ():
        raise ValueError(f"`{name}` must return one number, not shape {jnp.shape(value)}.")
    return jnp.asarray(value) * 1.0


def _extend(
    cost: Callable, of_state: Jacobian | None, of_args: Jacobian | None
) -> tuple[Jacobian | None, Jacobian | None]:
    """The user's Jacobians, with a row for the integral, on which nothing depends."""

    def state(t: Array, state: tuple, args: PyTree) -> tuple:
        y = state[0]
        tree: Any = jax.tree.structure(y)
        assert of_state is not None
        rows = zip(tree.flatten_up_to(of_state(t, y, args)), jax.tree.leaves(y), strict=True)
        upper = jax.tree.unflatten(tree, [(row, jnp.zeros_like(leaf)) for row, leaf in rows])
        return upper, (jax.grad(cost, 1)(t, y, args), 0.0)

    def arguments(t: Array, state: tuple, args: PyTree) -> tuple:
        assert of_args is not None
        return of_args(t, state[0], args), eqx.filter_grad(lambda a: cost(t, state[0], a))(args)

    return None if of_state is None else state, None if of_args is None else arguments


class Sensitivities(eqx.Module):
    """A solution with its derivatives. States and inputs are in the order of `ravel_pytree`."""

    ys: PyTree[Float[Array, "rows ..."]]
    matrix: Float[Array, "rows states inputs"]
    """S(t): the derivative of each state in each input; under `subject=`, in the row's own."""
    status: Int[Array, "*subjects"]

    def propagate(self, covariance: ArrayLike) -> Float[Array, "rows states states"]:
        """S C S^T: the covariance of the states, to first order, if the inputs have this one."""
        covariance, count = jnp.asarray(covariance, self.matrix.dtype), self.matrix.shape[-1]
        if covariance.shape != (count, count):
            raise ValueError(
                f"There are {count} inputs, so `covariance` must have shape {(count, count)}, not "
                f"{covariance.shape}. For independent inputs, write `jnp.diag(variances)`."
            )
        return self.matrix @ covariance @ self.matrix.mT


def sensitivities(
    rhs: Rhs,
    y0: PyTree,
    ts: ArrayLike | Design,
    args: PyTree = None,
    *,
    wrt: Literal["args", "y0", "both"] = "args",
    **options: Any,
) -> Sensitivities:
    """Solve the sensitivity equations for the real numbers in `args`, `y0`, or both in that order.

    `options` are those of `solve`.
    """
    if wrt not in ("args", "y0", "both"):
        raise ValueError(f"`wrt` must be 'args', 'y0' or 'both', not {wrt!r}.")
    dtype = inputs.working_dtype(y0, ts, args, options.get("t0"), options.get("breaks"))
    arguments = Arguments.split(args, dtype)
    given = (
        eqx.combine(arguments.arrays, arguments.static),
        jax.tree.map(lambda y: inputs.cast("y0", y, dtype), y0),
    )
    chosen = tuple(
        eqx.is_inexact_array if wrt in (name, "both") else False for name in ("args", "y0")
    )
    varied, fixed = eqx.partition(given, chosen)
    leaves, tree = jax.tree.flatten(varied)
    if not leaves:
        raise ValueError(
            "`args` holds no real numbers to differentiate in. Write 1.0 rather than 1."
        )
    population = isinstance(ts, Design) or options.get("subject") is not None
    shapes = [leaf.shape[population:] for leaf in leaves]
    size = sum(map(math.prod, shapes))

    options.setdefault("sensitivity", "forward")

    def states(change: Array) -> tuple[Array, Any]:
        parts = zip(leaves, unpack(change, shapes), strict=True)
        moved = jax.tree.unflatten(tree, [leaf + part for leaf, part in parts])
        args, y0 = eqx.combine(moved, fixed)
        solution = solve(rhs, y0, ts, args, **options)
        rows = [
            y.reshape(len(y), np.prod(y.shape[1:], dtype=int)) for y in jax.tree.leaves(solution.ys)
        ]
        return jnp.concatenate(rows, axis=1), solution

    matrix, solution = jax.jacfwd(states, has_aux=True)(jnp.zeros(size, dtype))
    return Sensitivities(solution.ys, matrix, solution.status)
