"""A user's function as a pure program, with all that it closes over turned into arguments."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal
from jaxtyping import Array

from numpyro_ode.bounds import check_bounds


class Traced:
    """A function of arrays that compares by what it computes.

    A model makes a new `rhs` closure each time it runs. Equal programs share one compilation,
    and a changed global or closed-over value can never be served from a stale one.
    """

    def __init__(self, jaxpr: Jaxpr, slots: tuple[int, ...]) -> None:
        self.jaxpr = jaxpr
        self._slots = slots
        self._key = (_fingerprint(jaxpr), slots)
        self._hash = hash(self._key)

    def __call__(self, closed: Sequence[Array], *inputs: Array) -> list[Array]:
        return jax.core.eval_jaxpr(self.jaxpr, [], *self.bound(closed), *inputs)

    @property
    def size(self) -> int:
        """Of the first output."""
        output: Any = self.jaxpr.outvars[0].aval
        return output.size

    def bound(self, closed: Sequence[Array]) -> list[Array]:
        """Those of the closed-over values that this function takes."""
        return [closed[i] for i in self._slots]

    def sources(self) -> tuple[set[int], set[int]]:
        """Which inputs the outputs depend on, and which closed-over values."""
        used, count = set().union(*sources(self.jaxpr)), len(self._slots)
        return {i - count for i in used if i >= count}, {self._slots[i] for i in used if i < count}

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Traced) and self._key == other._key


def trace(fn: Callable[..., Any], inputs: Sequence[Any], closed: list[Any]) -> Traced:
    """Trace `fn(*inputs)`, and append to `closed` the values it closes over that are not there."""
    # The program runs both inside and outside `shard_map`, and so must belong to no mesh.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        program = jax.make_jaxpr(fn)(*inputs)
    check_bounds(program)
    slot = {id(value): index for index, value in enumerate(closed)}
    for value in program.consts:
        if slot.setdefault(id(value), len(closed)) == len(closed):
            closed.append(value)
    slots = tuple(slot[id(value)] for value in program.consts)
    return Traced(program.replace(consts=[]), slots)


def sources(jaxpr: Jaxpr) -> list[frozenset[int]]:
    """For each output, the inputs that it may depend on."""
    found = {var: frozenset([i]) for i, var in enumerate(jaxpr.invars)}

    def read(atom: Any) -> frozenset[int]:
        return frozenset() if isinstance(atom, Literal) else found.get(atom, frozenset())

    for eqn in jaxpr.eqns:
        found |= dict.fromkeys(eqn.outvars, frozenset().union(*map(read, eqn.invars)))
    return [read(atom) for atom in jaxpr.outvars]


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
