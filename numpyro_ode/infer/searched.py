"""The result of a marginal model's inner search, for programs that go on from there.

A search through an ODE takes most of such a program's compilation. The compiled gradient holds the
same search, and so lends its result, unless its third derivatives would take longer in all.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from numpyro_ode.infer.density import Density
from numpyro_ode.sites.marginalize import Conditional

# Positions times latents, up to which borrowing loses less than half of what it saves.
_MOST_BORROWED = 100_000


class Searched(NamedTuple):
    log_density: Any
    failures: Any
    conditional: Conditional


class Searches:
    """For a program that is to run at about `count` positions.

    It takes what `lent` gives as an argument, and hands one row of that to `traced`.
    """

    def __init__(self, density: Density, count: float) -> None:
        self._density = density
        self.is_borrowed = density.lends and count * len(density.floats[-1]) <= _MOST_BORROWED

    def shapes(self, *rows: int) -> Searched | None:
        if not self.is_borrowed:
            return None
        density = self._density
        arguments = density.position, density.floats, np.float64(1)
        point, conditional = jax.eval_shape(density.found, *arguments)
        shapes = Searched(point.log_density, point.failures, conditional)
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct((*rows, *a.shape), a.dtype), shapes)

    def lent(self, position: np.ndarray) -> Searched | None:
        if not self.is_borrowed:
            return None
        point, conditional = self._density.finder()(position)
        return Searched(point.log_density, point.failures.astype(np.int32), conditional)

    def traced(self, position: Array, lent: Searched | None, floats: list) -> Searched:
        score = self._density.score(position, floats)
        assert score.conditional is not None
        if lent is not None:  # Nothing then uses this trace's own search, and it is dropped.
            return lent._replace(conditional=lent.conditional.attached(score.conditional))
        log_density = score.log_joint + score.log_jacobian
        return Searched(log_density, self._density.failures(score), score.conditional)
