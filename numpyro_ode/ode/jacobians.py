"""The user's analytic Jacobians: into plain matrices, and checked against autodiff."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from numpyro_ode.ode.problem import Problem
from numpyro_ode.ode.rows import Rows
from numpyro_ode.ode.signature import Layout, Signature
from numpyro_ode.ode.system import T0, Params, first_segment, substitute
from numpyro_ode.ode.traced import Traced

type Jacobian = Callable[[Any, Any, Any], PyTree]
type Jacobians = Jacobian | tuple[Jacobian | None, Jacobian | None] | None

# Besides the start, the check looks at this many rows, spread evenly.
_CHECKED_ROWS = 6


class Comparison(NamedTuple):
    """The worst entry of [Jy Jtheta] among those checked."""

    wrong: Array
    t: Array
    row: Array
    column: Array
    given: Array
    expected: Array


def as_pair(jacobians: Jacobians) -> tuple[Jacobian | None, Jacobian | None]:
    pair = tuple(jacobians) if isinstance(jacobians, tuple | list) else (jacobians, None)
    if len(pair) != 2 or not all(fn is None or callable(fn) for fn in pair):
        raise TypeError(
            "`rhs_jacobian` must be a function of (t, y, args) that gives d rhs / dy, or a pair "
            "of such functions for d rhs / dy and d rhs / d args, either of which may be None."
        )
    return pair


def trace_jacobians(
    jacobians: Jacobians, signature: Signature
) -> tuple[Traced | None, Traced | None]:
    """Jy as one matrix, and Jtheta as a matrix for each array in `args`."""
    layout, (of_state, of_args) = signature.layout, as_pair(jacobians)
    arrays, tree = jax.tree.flatten(signature.arguments.arrays, is_leaf=lambda leaf: leaf is None)
    types = iter(signature.arg_types)
    args = [None if leaf is None else next(types) for leaf in arrays]
    states = [jax.ShapeDtypeStruct(shape, signature.dtype) for shape in layout.shapes]

    def pack_state(value: PyTree) -> list[Array]:
        return [jnp.concatenate(_blocks(value, layout, layout.tree, states, "y"), axis=1)]

    def pack_args(value: PyTree) -> list[Array]:
        return _blocks(value, layout, tree, args, "args")

    return (
        None if of_state is None else signature.trace(of_state, pack_state),
        None if of_args is None else signature.trace(of_args, pack_args),
    )


def _blocks(value: PyTree, layout: Layout, tree: Any, leaves: list[Any], name: str) -> list[Array]:
    """From the nesting of `jax.jacobian` to a matrix for each of `leaves` that is an array."""
    mismatch = f"`rhs_jacobian` must give d rhs / d {name} in the layout of `jax.jacobian`"
    try:
        table = [tree.flatten_up_to(row) for row in layout.tree.flatten_up_to(value)]
    except ValueError as error:
        raise ValueError(
            f"{mismatch}: the structure of {name} inside that of the state."
        ) from error

    def block(entry: Any, shape: tuple[int, ...], leaf: Any) -> Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return jnp.zeros((math.prod(shape), leaf.size))
        if (entry := jnp.asarray(entry)).shape != shape + leaf.shape:
            raise ValueError(
                f"{mismatch}, with a block of shape {shape + leaf.shape}, not {entry.shape}."
            )
        return entry.reshape(math.prod(shape), leaf.size)

    return [
        jnp.concatenate(
            [block(row[j], shape, leaf) for row, shape in zip(table, layout.shapes, strict=True)]
        )
        for j, leaf in enumerate(leaves)
        if leaf is not None
    ]


def compare(problem: Problem, params: Params, rows: Rows, ys: Array) -> Comparison:
    """Differentiate the equations with and without the user's Jacobians, along the solution."""
    params, rows, ys = jax.lax.stop_gradient((params, rows, ys))
    system = problem.system.base
    plain = replace(system, state_jacobian=None, args_jacobian=None)
    places = [i for i in system.arg_indices if jnp.issubdtype(params[i].dtype, jnp.floating)]
    places = places if system.args_jacobian is not None else []

    def both(segment: Array, t: Array, y: Array, subject: Array) -> list[Array]:
        own = problem.select(params, subject)

        def matrix(field: Callable) -> Array:
            moved = jax.jacfwd(
                lambda y, args: field(segment, t, y, substitute(own, places, args)), (0, 1)
            )
            of_state, of_args = moved(y, [own[i] for i in places])
            blocks = [of_state[:, : system.states], *(a.reshape(len(y), -1) for a in of_args)]
            return jnp.concatenate(blocks, axis=1)[: system.states]

        return [matrix(system.field), matrix(plain.field)]

    picks = np.unique(np.linspace(0, len(ys) - 1, _CHECKED_ROWS).astype(int))
    own = problem.select(params, rows.subject[0])
    start = (first_segment(own), own[T0], system.initial(own), rows.subject[0])
    along = (rows.segment, rows.times, ys, rows.subject)
    points = [
        jnp.concatenate([first[None], rest[picks]])
        for first, rest in zip(start, along, strict=True)
    ]
    given, expected = jax.vmap(both)(*points)

    eps, size = jnp.finfo(ys.dtype).eps, jnp.where(jnp.isfinite(expected), abs(expected), 0)
    # A term that cancels leaves rounding errors of the size of its neighbours.
    allowed = eps**0.5 * size + 1e3 * eps * size.max(axis=(0, 2), keepdims=True) + eps**2
    excess = jnp.nan_to_num(abs(given - expected) / allowed, nan=jnp.inf)
    excess = jnp.where(jnp.isfinite(expected), excess, 0)
    worst = jnp.unravel_index(jnp.argmax(excess), excess.shape)
    return Comparison(
        excess[worst] > 1, points[1][worst[0]], worst[1], worst[2], given[worst], expected[worst]
    )


def describe(comparison: Comparison, signature: Signature) -> str:
    def entries(name: str, tree: PyTree) -> list[str]:
        return [
            name + jax.tree_util.keystr(path) + (str(list(index)) if index else "")
            for path, leaf in jax.tree.leaves_with_path(tree)
            if jnp.issubdtype(leaf.dtype, jnp.floating)
            for index in np.ndindex(leaf.shape)
        ]

    state = signature.layout.unravel(jnp.zeros(signature.layout.size))
    args = jax.tree.unflatten(jax.tree.structure(signature.arguments.arrays), signature.arg_types)
    columns = entries("y", state) + entries("args", args)
    return (
        f"`rhs_jacobian` gives d {entries('rhs', state)[comparison.row]} / d "
        f"{columns[comparison.column]} = {comparison.given:.8g} at t = {comparison.t:.6g}, but "
        f"differentiating `rhs` gives {comparison.expected:.8g}."
    )
