"""The result of a marginal model's inner search, for programs that go on from there.

A search through an ODE takes most of such a program's compilation. The compiled gradient holds the
same search, and so lends its result, unless its third derivatives would take longer in all.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from numpyro_ode.infer.density import Density, Point
from numpyro_ode.sites.marginalize import Conditional

# Positions times latents, up to which borrowing loses less than half of what it saves.
_MOST_BORROWED = 100_000


class Searched(NamedTuple):
    log_density: Any
    failures: Any
    conditional: Conditional


class Searches:
    """For a program that is to run at about `count` positions.

    It takes the arrays that `lent` gives as an argument, and hands one row of them to `traced`.
    They are bare, since the two programs may hold equal structures that are not the same object.
    """

    def __init__(self, density: Density, count: float) -> None:
        self._density = density
        self.is_borrowed = density.lends and count * len(density.floats[-1]) <= _MOST_BORROWED

    def shapes(self, *rows: int) -> list[jax.ShapeDtypeStruct]:
        leaves = jax.tree.leaves(self._template) if self.is_borrowed else []
        return [jax.ShapeDtypeStruct((*rows, *leaf.shape), leaf.dtype) for leaf in leaves]

    def lent(self, position: np.ndarray) -> list[Any]:
        if not self.is_borrowed:
            return []
        point, conditional = self._find(position)
        return jax.tree.leaves((point.log_density, point.failures.astype(np.int32), conditional))

    def traced(self, position: Array, lent: list[Array], floats: list) -> Searched:
        score = self._density.score(position, floats)
        assert score.conditional is not None
        if self.is_borrowed:  # Nothing then uses this trace's own search, and it is dropped.
            found = jax.tree.unflatten(jax.tree.structure(self._template), lent)
            return found._replace(conditional=found.conditional.attached(score.conditional))
        log_density = score.log_joint + score.log_jacobian
        return Searched(log_density, self._density.failures(score), score.conditional)

    @cached_property
    def _find(self) -> Callable[..., tuple[Point, Any]]:
        return self._density.finder()

    @cached_property
    def _template(self) -> Searched:
        density = self._density
        arguments = density.position, density.floats, np.float64(1)
        point, conditional = jax.eval_shape(density.found, *arguments)
        return Searched(point.log_density, point.failures, conditional)
