"""A user's function as a pure program, with all that it closes over turned into arguments."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal
from jaxtyping import Array


class Traced:
    """A function of arrays that compares by what it computes.

    A model makes a new `rhs` closure each time it runs. Equal programs share one compilation,
    and a changed global or closed-over value can never be served from a stale one.
    """

    def __init__(self, jaxpr: Jaxpr, slots: tuple[int, ...]) -> None:
        self._jaxpr = jaxpr
        self._slots = slots
        self._key = (_fingerprint(jaxpr), slots)
        self._hash = hash(self._key)

    def __call__(self, closed: Sequence[Array], *inputs: Array) -> list[Array]:
        return jax.core.eval_jaxpr(self._jaxpr, [], *(closed[i] for i in self._slots), *inputs)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Traced) and self._key == other._key


def trace(fn: Callable[..., Any], inputs: Sequence[Any], closed: list[Any]) -> Traced:
    """Trace `fn(*inputs)`, and append to `closed` the values it closes over that are not there."""
    program = jax.make_jaxpr(fn)(*inputs)
    slot = {id(value): index for index, value in enumerate(closed)}
    for value in program.consts:
        if slot.setdefault(id(value), len(closed)) == len(closed):
            closed.append(value)
    slots = tuple(slot[id(value)] for value in program.consts)
    return Traced(program.replace(consts=[]), slots)


def _fingerprint(jaxpr: Jaxpr) -> Hashable:
    """Equal only for equal programs. Nested programs and rules compare by identity."""
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, numbers.setdefault(atom, len(numbers))

    inputs = tuple(map(name, jaxpr.invars))
    equations = tuple(
        (eqn.primitive, tuple(eqn.params.items()), tuple(map(name, [*eqn.invars, *eqn.outvars])))
        for eqn in jaxpr.eqns
    )
    return inputs, equations, tuple(map(name, jaxpr.outvars))
