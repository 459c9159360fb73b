"""Whether an `rhs` may jump at a moment that the solver cannot find by itself."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax.extend import core

_COMPARING = {"lt", "le", "gt", "ge"}
_JUMPING = _COMPARING | {"eq", "ne", "floor", "ceil", "round", "rem", "sign", "argmax", "argmin"}


def may_jump(jaxpr: core.Jaxpr) -> bool:
    """Of a program whose first input is the time, and whose other inputs are the state.

    It errs towards yes. Only comparisons of the time itself with a constant are known to be safe.
    """
    time, moving = id(jaxpr.invars[0]), set(map(id, jaxpr.invars))
    for equation in jaxpr.eqns:
        inputs = [id(atom) for atom in equation.invars if id(atom) in moving]
        if not inputs:
            continue
        name = equation.params["name"] if equation.primitive.name == "jit" else None
        is_search = name == "searchsorted" and id(equation.invars[-1]) == time
        if inputs == [time] and (is_search or equation.primitive.name in _COMPARING):
            continue
        if any(map(_jumps, _nested(equation))):
            return True
        moving.update(map(id, equation.outvars))
    return False


def _nested(equation: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    yield equation
    for inner in core.jaxprs_in_params(equation.params):
        for each in inner.eqns:
            yield from _nested(each)


def _jumps(equation: core.JaxprEqn) -> bool:
    def is_float(atom: Any) -> bool:
        return jnp.issubdtype(atom.aval.dtype, jnp.floating)

    if equation.primitive.name == "convert_element_type":
        return is_float(equation.invars[0]) and not is_float(equation.outvars[0])
    return equation.primitive.name in _JUMPING and any(map(is_float, equation.invars))
