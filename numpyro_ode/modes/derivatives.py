"""Values that take their derivatives from somewhere other than the code that found them."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, PyTree


def frozen[T](tree: T) -> T:
    """`stop_gradient` for a pytree whose leaves needn't all be arrays."""
    return jax.tree.map(lambda x: lax.stop_gradient(x) if eqx.is_inexact_array(x) else x, tree)


def partial_jvp(function: Callable, inputs: PyTree, tangents: PyTree) -> PyTree:
    """The tangent of `function(inputs)`, where a tangent of None marks a constant."""
    moving = jax.tree.map(lambda t: t is not None, tangents, is_leaf=lambda t: t is None)
    varied, fixed = eqx.partition(inputs, moving, is_leaf=lambda x: x is None)
    return jax.jvp(lambda varied: function(eqx.combine(varied, fixed)), (varied,), (tangents,))[1]


@eqx.filter_custom_jvp
def with_derivative_of(value: PyTree, inputs: PyTree, *, function: Callable) -> PyTree:
    """`value`, with the derivatives of `function(inputs)`, which runs only if they are taken.

    `function` must close over no traced value.
    """
    return value


@with_derivative_of.def_jvp
def _with_derivative_of_jvp(primals: tuple, tangents: tuple, *, function: Callable) -> tuple:
    value, inputs = primals
    tangent = partial_jvp(function, inputs, tangents[1])
    return with_derivative_of(value, inputs, function=function), tangent


@eqx.filter_custom_jvp
def implicit_root(
    root: Array,
    inputs: PyTree,
    *,
    equation: Callable,
    solve: Callable,
    transpose_solve: Callable | None = None,
) -> Array:
    """`root`, differentiable to any order as the solution of `equation(root, inputs) = 0`.

    `solve(matvec, b, root, inputs)` inverts the equation's Jacobian in `root`, which is symmetric
    unless `transpose_solve` is given. No function may close over a traced value.
    """
    return root


@implicit_root.def_jvp
def _implicit_root_jvp(primals: tuple, tangents: tuple, **functions: Any) -> tuple[Array, Array]:
    root, inputs = implicit_root(*primals, **functions), primals[1]
    equation, transpose_solve = functions["equation"], functions.get("transpose_solve")
    forcing = partial_jvp(lambda inputs: equation(root, inputs), inputs, tangents[1])
    fixed = frozen((root, inputs))

    def matvec(v: Array) -> Array:
        return jax.jvp(lambda x: equation(x, inputs), (root,), (v,))[1]

    def bind(solve: Callable) -> Callable:
        return lambda matvec, b: solve(matvec, b, *fixed)

    transposed = bind(transpose_solve) if transpose_solve else None
    tangent = lax.custom_linear_solve(
        matvec, -forcing, bind(functions["solve"]), transposed, symmetric=not transpose_solve
    )
    return root, tangent


@jax.custom_jvp
def spoil_derivative(value: Array, failed: Bool[ArrayLike, "..."]) -> Array:
    """`value`, whose derivative is NaN where `failed`.

    A cotangent of exactly zero stays zero, so that a caller who masks the failures of a batch
    still gets the gradient of the rest.
    """
    return value


@spoil_derivative.defjvp
def _spoil_derivative_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    value, failed = primals

    def forward(_: Any, t: Array) -> Array:
        return jnp.where(failed, jnp.nan, t)

    def backward(_: Any, t: Array) -> Array:
        return jnp.where(failed & (t != 0), jnp.nan, t)

    # A solve with the identity is JAX's public way to give a linear map a transpose of its own.
    tangent = lax.custom_linear_solve(lambda t: t, tangents[0], forward, backward)
    return spoil_derivative(value, failed), tangent
