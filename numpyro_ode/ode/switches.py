"""The times at which `rhs` jumps or has a kink, read from its program.

A step across such a time loses accuracy or misses a pulse, and differentiation sees nothing of a
jump whose time is a parameter. So wherever `rhs` compares a linear function of `t` with something
that depends on neither `t` nor the state, the time of the change becomes an event.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jaxtyping import Array, Float

from numpyro_ode.ode.traced import sources

_COMPARING = {"lt", "le", "gt", "ge", "max", "min"}
_CHOOSING = {"max", "min", "clamp", "select_n"}
_CHANGING_AT_ZERO = {"abs", "sign"}
_LINEAR = {
    *("add", "add_any", "sub", "neg", "copy", "convert_element_type"),
    *("broadcast_in_dim", "concatenate", "reshape", "slice", "squeeze", "stack", "transpose"),
}
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}


class _Kind(IntEnum):
    CONSTANT = 0
    LINEAR = 1  # In time.
    OTHER = 2


class _Value(NamedTuple):
    kind: _Kind
    array: Any = None


_UNKNOWN = _Value(_Kind.OTHER)


def switch_times(jaxpr: Jaxpr, inputs: Sequence[Array], time: int) -> Float[Array, " switches"]:
    """When the program changes branch; infinity for a comparison that never does.

    `inputs[time]` is the time and the next input is the state. Neither's value is used.
    """

    def gaps(t: Array, inputs: Sequence[Array]) -> list[Array]:
        values = [_Value(_Kind.CONSTANT, array) for array in inputs]
        values[time : time + 2] = [_Value(_Kind.LINEAR, t), _UNKNOWN]
        found: list[Array] = []
        _walk(jaxpr, values, found)
        return [jnp.ravel(gap).astype(t.dtype) for gap in found]

    origin = jnp.zeros_like(inputs[time])
    # Of switches at one time the last is credited with the jump: let it be one that can move.
    counts = [len(used) for used in sources(jax.make_jaxpr(gaps)(origin, inputs))]
    offsets, slopes = jax.jvp(lambda t: gaps(t, inputs), (origin,), (origin + 1,))
    times = [jnp.zeros(0, origin.dtype)]
    for i in sorted(range(len(counts)), key=counts.__getitem__):
        real = jnp.isfinite(offsets[i]) & jnp.isfinite(slopes[i]) & (slopes[i] != 0)
        root = -jnp.where(real, offsets[i], 0) / jnp.where(real, slopes[i], 1)
        times.append(jnp.where(real, root, jnp.inf))
    return jnp.concatenate(times)


def _walk(jaxpr: Jaxpr, inputs: Sequence[_Value], found: list[Array]) -> list[_Value]:
    """Evaluate all that is constant or linear in time, and note each gap that changes sign."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    known |= {
        var: _Value(_Kind.CONSTANT, c) for var, c in zip(jaxpr.constvars, jaxpr.consts, strict=True)
    }

    def read(atom: Any) -> _Value:
        return _Value(_Kind.CONSTANT, atom.val) if isinstance(atom, Literal) else known[atom]

    for eqn in jaxpr.eqns:
        outputs = _apply(eqn, [read(atom) for atom in eqn.invars], found)
        known |= zip(eqn.outvars, outputs or [_UNKNOWN] * len(eqn.outvars), strict=True)
    return [read(atom) for atom in jaxpr.outvars]


def _apply(eqn: JaxprEqn, inputs: list[_Value], found: list[Array]) -> list[_Value] | None:
    name, kinds = eqn.primitive.name, [value.kind for value in inputs]
    kind, arrays = max(kinds, default=_Kind.CONSTANT), [value.array for value in inputs]
    if kind == _Kind.CONSTANT or (kind == _Kind.LINEAR and _stays_linear(eqn, kinds)):
        if eqn.effects:
            return None
        result = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params))
        return [_Value(kind, x) for x in (result if eqn.primitive.multiple_results else [result])]
    if _Kind.LINEAR not in kinds:
        return None
    if name == "jit" and eqn.params["name"] == "searchsorted" and kind == _Kind.LINEAR:
        found.append(jnp.ravel(arrays[1])[:, None] - jnp.ravel(arrays[0]))
    elif name in _CALLS:
        return _walk(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], inputs, found)
    elif name == "cond":
        for branch in eqn.params["branches"]:
            _walk(branch, inputs[1:], found)
    elif kind == _Kind.LINEAR and name in _COMPARING:
        found.append(arrays[0] - arrays[1])
    elif kind == _Kind.LINEAR and name in _CHANGING_AT_ZERO:
        found.append(arrays[0])
    elif kind == _Kind.LINEAR and name == "clamp":
        found += [arrays[1] - arrays[0], arrays[1] - arrays[2]]
    if name in _CHOOSING and kinds.count(_Kind.LINEAR) == 1:
        # Follow the branch that moves with time. A break too many does no harm.
        moving = arrays[kinds.index(_Kind.LINEAR)]
        return [_Value(_Kind.LINEAR, jnp.broadcast_to(moving, _output(eqn).shape))]
    return None


def _output(eqn: JaxprEqn) -> Any:
    return eqn.outvars[0].aval


def _stays_linear(eqn: JaxprEqn, kinds: list[_Kind]) -> bool:
    name = eqn.primitive.name
    if name == "mul":
        return _Kind.CONSTANT in kinds
    if name == "div":
        return kinds[1] == _Kind.CONSTANT
    return name in _LINEAR and jnp.issubdtype(_output(eqn).dtype, jnp.floating)
