"""Derivatives of any order that cost a few solves, however many inputs there are.

The k-th derivative of a solve is a form <cotangent, D^k ys [v_1, ..., v_k]>, linear in each of its
slots. With the cotangent's slot left open, it is a solve of the sensitivity equations in the given
directions. With a direction's slot open, it is a backward pass over the solve in the others.
Differentiating the form adds a slot, and transposing it moves the opening, so that one JAX
primitive is closed under every mixture of the two.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from numpyro_ode.ode.arrays import lead
from numpyro_ode.ode.control import Tolerance
from numpyro_ode.ode.methods.explicit import Explicit
from numpyro_ode.ode.problem import Problem, integrate
from numpyro_ode.ode.reverse import pull_back
from numpyro_ode.ode.rows import Rows
from numpyro_ode.ode.system import Params, substitute
from numpyro_ode.status import Status

# What a solve in one direction costs, in columns of the sensitivity equations.
_DIRECTED_COST = 3


def backward_cost(problem: Problem, rows: Rows) -> float:
    """What an adjoint costs in columns, as measured.

    It starts afresh at each row, and in a stiff system must then follow a fast transient.
    """
    restart = 0.25 if isinstance(problem.method.solver, Explicit) else 4
    return 32 + restart * len(rows.times) / len(rows.status)


class Operands(NamedTuple):
    params: Params
    rows: Rows
    tolerance: Tolerance
    directions: tuple[dict[int, Array], ...]  # Each by the places of the inputs that it moves.
    cotangent: Array | None = None


type OfSolve = Callable[[Problem, Params, Rows, Tolerance], Array]


@dataclass(frozen=True)
class Form:
    """`states` and `rates` give a solve's rows and their slopes in time, differentiably."""

    problem: Problem
    states: OfSolve
    rates: OfSolve
    target: tuple[int, ...] | None = None  # The inputs of the open slot, if it is a direction's.

    def __call__(self, operands: Operands) -> list[Array]:
        leaves, tree = jax.tree.flatten(operands)
        return _form.bind(*leaves, form=self, tree=tree)

    def of(self, fn: Callable[[Params], Array], operands: Operands) -> list[Array]:
        """The same form for any other function of the inputs, by JAX's own rules."""

        def at(fn: Callable[[Params], Array], params: Params, moved: dict[int, Array]) -> Array:
            return fn(substitute(params, list(moved), list(moved.values())))

        def along(fn: Callable[[Params], Array], direction: dict, params: Params) -> Array:
            return jax.jvp(
                partial(at, fn, params), [{i: params[i] for i in direction}], [direction]
            )[1]

        for direction in operands.directions:
            fn = partial(along, fn, direction)
        if self.target is None:
            return [fn(operands.params)]
        inputs = {i: operands.params[i] for i in self.target}
        return jax.tree.leaves(
            jax.vjp(partial(at, fn, operands.params), inputs)[1](operands.cotangent)
        )


def _evaluate(*leaves: Array, form: Form, tree: Any) -> list[Array]:
    params, rows, tolerance, directions, cotangent = jax.tree.unflatten(tree, leaves)
    problem, order = form.problem, len(directions)
    for direction in directions:
        problem, params = problem.along(params, tuple(direction), tuple(direction.values()))
    if form.target is not None:
        cotangent = lead(cotangent, cotangent.ndim + order)
        cotangent = jnp.pad(cotangent, [(0, 0)] * (cotangent.ndim - order) + [(1, 0)] * order)
        return list(pull_back(problem, form.target, params, rows, tolerance, cotangent))
    outcome = integrate(problem, params, rows, tolerance)
    change = outcome.ys[..., *[1] * order]
    return [
        jnp.where(lead((outcome.status != Status.OK)[rows.subject], change.ndim), jnp.nan, change)
    ]


def _abstract(*leaves: Any, form: Form, tree: Any) -> list[Any]:
    types = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
    params, rows, *_ = jax.tree.unflatten(tree, types)
    if form.target is not None:
        return [jax.core.ShapedArray(params[i].shape, params[i].dtype) for i in form.target]
    state = form.problem.state_type(params)
    return [jax.core.ShapedArray((*rows.times.shape, *state.shape), state.dtype)]


def _jvp(primals: Any, tangents: Any, *, form: Form, tree: Any) -> tuple[list[Array], list[Any]]:
    operands = jax.tree.unflatten(tree, primals)
    moving = [None if isinstance(d, ad.Zero) or d.size == 0 else d for d in tangents]
    changes, directions = jax.tree.unflatten(tree, moving), operands.directions
    terms = []

    def vary(others: tuple[dict[int, Array], ...], change: dict[int, Array | None]) -> None:
        if direction := {i: d for i, d in change.items() if d is not None}:
            terms.append(form(operands._replace(directions=(*others, direction))))

    def delayed(params: Params) -> Array:
        rates = form.rates(form.problem, params, operands.rows, operands.tolerance)
        return rates * lead(changes.rows.times, rates.ndim)

    vary(directions, dict(enumerate(changes.params)))
    for slot, change in enumerate(changes.directions):
        vary(directions[:slot] + directions[slot + 1 :], change)
    if changes.cotangent is not None:
        terms.append(form(operands._replace(cotangent=changes.cotangent)))
    if changes.rows.times is not None:
        terms.append(form.of(delayed, operands))
    values = form(operands)
    if not terms:
        return values, [jnp.zeros_like(value) for value in values]
    return values, [sum(parts[1:], parts[0]) for parts in zip(*terms, strict=True)]


def _transpose(outputs: list[Any], *leaves: Any, form: Form, tree: Any) -> list[Array | None]:
    operands = jax.tree.unflatten(tree, leaves)
    outputs = [ad.instantiate_zeros(output) for output in outputs]
    slot = next(
        (d for d in operands.directions if any(map(ad.is_undefined_primal, d.values()))), None
    )
    filled = operands._replace(directions=tuple(d for d in operands.directions if d is not slot))
    if form.target is None:
        filled = filled._replace(cotangent=outputs[0])
    else:
        direction = dict(zip(form.target, outputs, strict=True))
        filled = filled._replace(directions=(*filled.directions, direction))
    if slot is None:
        results = iter(replace(form, target=None)(filled._replace(cotangent=None)))
    else:
        target = tuple(i for i, leaf in slot.items() if ad.is_undefined_primal(leaf))
        results = iter(replace(form, target=target)(filled))
    return [next(results) if ad.is_undefined_primal(leaf) else None for leaf in leaves]


def _batch(leaves: Any, axes: Any, *, form: Form, tree: Any) -> tuple[list[Array], list[int]]:
    mapped = {
        i: jnp.moveaxis(leaves[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
    }

    def operands(values: dict[int, Array]) -> Operands:
        return jax.tree.unflatten(tree, [values.get(i, leaf) for i, leaf in enumerate(leaves)])

    def by_columns(values: dict[int, Array]) -> list[Array]:
        own = operands(values)
        problem = replace(form.problem, sensitivity="forward")
        return form.of(lambda params: form.states(problem, params, own.rows, own.tolerance), own)

    shared = operands(mapped)
    one_solve = min(mapped) >= len(jax.tree.leaves(shared[:3]))
    size = len(next(iter(mapped.values())))
    if one_solve and form.problem.sensitivity == "auto" and _columns_pay(form, shared, size):
        results = jax.vmap(by_columns)(mapped)
    else:
        results = lax.map(lambda values: form(operands(values)), mapped)
    return results, [0] * len(results)


def _columns_pay(form: Form, operands: Operands, batch: int) -> bool:
    """Whether one solve with every column is cheaper than `batch` evaluations, as in a Jacobian."""
    slots = [*map(tuple, operands.directions), *([form.target] if form.target else [])]
    columns = math.prod(1 + form.problem.columns(operands.params, slot) for slot in slots)
    each = _DIRECTED_COST if form.target is None else backward_cost(form.problem, operands.rows)
    return columns <= batch * each * 2 ** (len(slots) - 1)


_form = Primitive("ode_derivative")
_form.multiple_results = True
_form.def_impl(_evaluate)
_form.def_abstract_eval(_abstract)
ad.primitive_jvps[_form] = _jvp
ad.primitive_transposes[_form] = _transpose
batching.primitive_batchers[_form] = _batch
mlir.register_lowering(_form, mlir.lower_fun(_evaluate, multiple_results=True))
