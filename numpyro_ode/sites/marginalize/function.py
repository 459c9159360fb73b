"""A function traced once, so that it can be differentiated many times without running the model."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import equinox as eqx
import jax
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from numpyro_ode.sites.fingerprint import fingerprint


class _Program:
    """Equal to another if it computes the same and has the same `owner`.

    The fingerprint leaves out derivative rules, for which the owner stands.
    """

    def __init__(self, jaxpr: core.Jaxpr, outputs: Any, owner: Hashable) -> None:
        self.jaxpr, self.outputs, self.owner = jaxpr, outputs, owner

    @cached_property
    def key(self) -> tuple:
        return fingerprint(self.jaxpr), self.outputs, self.owner

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Program) and self.key == other.key)


class Function(eqx.Module):
    """A pytree that holds all that the function closed over, as its first `inputs`."""

    program: _Program = eqx.field(static=True)
    inputs: tuple

    @classmethod
    def trace(cls, function: Callable, *args: Any, owner: Hashable = None) -> "Function":
        """Trace `function(*args)`, and drop whatever its outputs don't need."""
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        closed = traced.consts
        is_argument = [i >= len(closed) for i in range(len(closed) + len(traced.invars))]
        jaxpr, used = dce_jaxpr(traced.replace(consts=[]), True, is_argument)
        inputs = tuple(value for value, is_used in zip(closed, used, strict=False) if is_used)
        return cls(_Program(jaxpr, jax.tree.structure(shapes), owner), inputs)

    def __call__(self, *args: Any) -> Any:
        outputs = jax.core.eval_jaxpr(self.program.jaxpr, [], *self.inputs, *jax.tree.leaves(args))
        return self.program.outputs.unflatten(outputs)

    def bind(self, *args: Any) -> "Function":
        """Fix the first arguments."""
        return Function(self.program, (*self.inputs, *jax.tree.leaves(args)))

    @property
    def is_concrete(self) -> bool:
        return not any(isinstance(value, jax.core.Tracer) for value in self.inputs)

    def dependence(self) -> Any:
        """For each output, whether the arguments can change it."""
        jaxpr = self.program.jaxpr
        outputs = range(len(jaxpr.outvars))
        used = (dce_jaxpr(jaxpr, [i == output for i in outputs])[1] for output in outputs)
        return self.program.outputs.unflatten(any(flags[len(self.inputs) :]) for flags in used)

    def hoisted(self) -> "Function":
        """Compute now what the arguments can't change. XLA would repeat it in each loop round."""
        jaxpr = self.program.jaxpr
        fixed, arguments = jaxpr.invars[: len(self.inputs)], jaxpr.invars[len(self.inputs) :]
        varying, before, after = set(arguments), [], []
        for equation in jaxpr.eqns:
            if varying.intersection(_variables(equation.invars)):
                varying.update(equation.outvars)
                after.append(equation)
                continue
            before.append(equation)
            if equation.primitive is core.primitives.broadcast_in_dim_p:
                after.append(equation)  # It costs nothing once fused, and memory if stored.
        made = {*arguments, *(var for equation in after for var in equation.outvars)}
        read = [*(atom for equation in after for atom in equation.invars), *jaxpr.outvars]
        shared = list(dict.fromkeys(var for var in _variables(read) if var not in made))
        first = jaxpr.replace(invars=fixed, outvars=shared, eqns=before)
        second = jaxpr.replace(invars=[*shared, *arguments], eqns=after)
        program = _Program(second, self.program.outputs, self.program.owner)
        return Function(program, tuple(jax.core.eval_jaxpr(first, [], *self.inputs)))


def _variables(atoms: list) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]
