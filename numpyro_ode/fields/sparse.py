"""Fields that are defined by the user's own sparse matrices."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike
from numpyro.distributions.constraints import positive
from scipy import sparse

from numpyro_ode.fields.constants import remembered, symmetric
from numpyro_ode.fields.field import Field, unconstrained
from numpyro_ode.fields.precision import Factored, Precision, precision_of
from numpyro_ode.fields.subspace import normals_of, read_constraints
from numpyro_ode.linalg.operator import Vector

# Past this ratio of a marginal variance to a conditional one, the factor is mostly round-off.
_SINGULAR = 1e12


class SparseNormal(Field):
    """A Gaussian whose precision is `precision / scale**2`.

    Args:
        precision: A SciPy or dense matrix. With `weights`, a list of them.
        weights: One for each matrix, which may be unknowns. The precision is the weighted sum,
            and the density is zero where that isn't positive definite.
        constraints: A matrix C, for C x = 0. The precision may be singular along its rows.
    """

    pytree_data_fields = ("weights",)
    pytree_aux_fields = ("_precision",)

    def __init__(
        self,
        precision: Any,
        scale: ArrayLike = 1.0,
        *,
        weights: Sequence[ArrayLike] | None = None,
        constraints: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        if weights is not None and not (
            isinstance(precision, list | tuple) and 0 < len(precision) == len(weights)
        ):
            raise ValueError(
                f"`precision` must be a list of {len(weights)} matrices, one a weight."
            )
        given = [precision] if weights is None else precision
        matrices = tuple(symmetric(matrix, "precision") for matrix in given)
        if len(shapes := {matrix.shape for matrix in matrices}) > 1:
            raise ValueError(f"The matrices in `precision` differ in shape: {sorted(shapes)}.")
        size = matrices[0].shape[0]
        normals = unconstrained(size)
        if constraints is not None:
            normals = normals_of(read_constraints(constraints, size), (size,))
        self.weights = () if weights is None else tuple(weights)
        self._precision = precision_of(matrices, normals)
        super().__init__(scale, normals, validate_args)
        if weights is None:
            _fixed(self._precision)

    @property
    def _parameters(self) -> tuple:
        return self.weights

    def _log_standard(self, x: Vector, *weights: Array) -> Array:
        if not weights:
            return (_fixed(self._precision).logdet - self._precision.quadratic([1.0], x)) / 2
        logdet = self._precision.matrix(jnp.array(weights, x.dtype)).factor().logdet()
        logdet = jnp.where(jnp.isfinite(logdet), logdet, -jnp.inf)
        return (logdet - self._precision.quadratic(weights, x)) / 2

    def _colour(self, noise: Vector, *weights: Array) -> Vector:
        if not weights:
            return self._precision.unwhiten(_fixed(self._precision), noise)
        return self._precision.matrix(jnp.array(weights, noise.dtype)).factor().unwhiten(noise)


@remembered
def _fixed(precision: Precision) -> Factored:
    factored = precision.factored()
    ratios = factored.variances * precision.matrices[0].diagonal()
    if not (math.isfinite(factored.logdet) and np.all(ratios < _SINGULAR)):
        raise ValueError(
            "`precision` is not positive definite. If it is singular, as an intrinsic field's is, "
            "pass the vectors that it sends to zero as `constraints`."
        )
    return factored


class Matern(Field):
    """A Matern field at the nodes of a mesh, by Lindgren, Rue and Lindstrom's SPDE.

    The precision is proportional to K C^-1 K with K = kappa^2 C + G, which gives the smoothness
    nu = 2 - dimension / 2.

    Args:
        mass: The finite-element mass matrix, which is lumped into C, or else C's diagonal.
        stiffness: The finite-element stiffness matrix G.
        scale: The standard deviation, away from the mesh's boundary.
        range: sqrt(8 nu) / kappa, the distance at which the correlation is about 0.14.
        dimension: Of the space that the mesh fills.
    """

    arg_constraints: dict[str, Any] = {"scale": positive, "range": positive}  # noqa: RUF012
    pytree_aux_fields = ("dimension", "_operator")

    def __init__(
        self,
        mass: Any,
        stiffness: Any,
        scale: ArrayLike,
        range: ArrayLike,
        *,
        dimension: int = 2,
        validate_args: bool | None = None,
    ) -> None:
        if dimension not in (1, 2, 3):
            raise ValueError(f"`dimension` must be 1, 2 or 3, but it is {dimension!r}.")
        stiffness = symmetric(stiffness, "stiffness")
        size = stiffness.shape[0]
        lumped = np.asarray(mass, float) if np.ndim(mass) == 1 else symmetric(mass, "mass").sum(1)
        if len(lumped) != size:
            raise ValueError(f"`mass` has {len(lumped)} nodes, but `stiffness` has {size}.")
        if not (is_used := np.isfinite(lumped) & (lumped > 0)).all():
            raise ValueError(
                f"Node {np.argmin(is_used)} has no positive `mass`. Is it in any element?"
            )
        matrices = sparse.diags_array(lumped, format="csr"), stiffness
        self._operator = precision_of(matrices, unconstrained(size))
        self.range, self.dimension = range, int(dimension)
        super().__init__(scale, unconstrained(size), validate_args)

    @property
    def _parameters(self) -> tuple:
        return (self.range,)

    def _log_standard(self, x: Vector, range: Array) -> Array:  # type: ignore[override]
        weights, forcing = self._equation(range, x.dtype)
        logdet = self._operator.matrix(weights).factor().logdet() - jnp.sum(jnp.log(forcing))
        return logdet - jnp.sum((self._operator.mv(weights, x) / forcing) ** 2) / 2

    def _colour(self, noise: Vector, range: Array) -> Vector:  # type: ignore[override]
        weights, forcing = self._equation(range, noise.dtype)
        return self._operator.matrix(weights).factor().solve(forcing * noise)

    def _equation(self, range: Array, dtype: Any) -> tuple[Array, Vector]:
        """K's weights, and the sds of the independent entries of K x."""
        nu = 2 - self.dimension / 2
        kappa = math.sqrt(8 * nu) / range.astype(dtype)
        variances = (4 * math.pi) ** (self.dimension / 2) / math.gamma(nu)
        forcing = np.sqrt(variances * self._operator.matrices[0].diagonal()).astype(dtype)
        return jnp.stack([kappa**2, jnp.ones_like(kappa)]), kappa**nu * forcing
