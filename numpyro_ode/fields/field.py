"""What all fields share: a scale, batches, and conditioning on linear constraints."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample

from numpyro_ode.fields.constants import remembered
from numpyro_ode.fields.subspace import Normals, Rows, normals_of, read_constraints, support_of
from numpyro_ode.linalg.operator import Vector

LOG_TAU = math.log(math.tau)


class Field(Distribution):
    """A Gaussian vector with mean zero: `scale` times a standard field with a sparse precision.

    With constraints, the density is with respect to volume in their subspace. A subclass gives
    `_log_standard` and `_colour`, each for one vector and one value of its `_parameters`.
    """

    arg_constraints: dict[str, Any] = {"scale": constraints.positive}  # noqa: RUF012
    pytree_aux_fields: tuple[str, ...] = ("_normals",)

    def __init__(self, scale: ArrayLike, normals: Normals, validate_args: bool | None) -> None:
        self.scale, self._normals = scale, normals
        support_of(normals)
        batch_shape = jnp.broadcast_shapes(*map(jnp.shape, (scale, *self._parameters)))
        super().__init__(batch_shape, normals.shape, validate_args=validate_args)

    @property
    def support(self) -> constraints.Constraint:
        return support_of(self._normals)

    @property
    def mean(self) -> Array:
        return jnp.zeros(self.shape())

    def constrained(self, matrix: Any) -> "Field":
        """This field given `matrix @ x = 0`, exactly and with the same sparsity.

        `matrix` is a vector, or has a row for each constraint. `np.ones(size)` is sum-to-zero.
        """
        return _Conditioned(self, read_constraints(matrix, self.event_shape[0]))

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        assert key is not None
        noise = jax.random.normal(key, self.shape(sample_shape))
        return jnp.expand_dims(self.scale, -1) * self._batched(self._colour, noise, "(n)")

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        standard = jnp.asarray(value) / jnp.expand_dims(self.scale, -1)
        if standard.shape[-1:] != self.event_shape:
            raise ValueError(
                f"The field has {self.event_shape[0]} entries, but the value has shape "
                f"{jnp.shape(value)}."
            )
        rank = self._normals.dimension - len(self._flat)
        log_standard = self._batched(self._log_standard, standard, "()")
        return log_standard - rank * (jnp.log(self.scale) + LOG_TAU / 2)

    @property
    def _parameters(self) -> tuple:
        return ()

    @property
    def _flat(self) -> Rows:
        """The direction, if any, in which the density is flat. Draws have no part along it."""
        return np.zeros((0, *self._normals.shape))

    def _log_standard(self, x: Vector, *parameters: Array) -> Float[Array, ""]:
        """(log det Q - x^T Q x) / 2, with the determinant taken where the density is proper."""
        raise NotImplementedError

    def _colour(self, noise: Vector, *parameters: Array) -> Vector:
        """A linear map from standard normal noise to the standard field."""
        raise NotImplementedError

    def _batched(self, method: Any, x: Array, output: str) -> Array:
        signature = f"(n){',()' * len(self._parameters)}->{output}"
        return jnp.vectorize(method, signature=signature)(x, *map(jnp.asarray, self._parameters))


class _Conditioned(Field):
    """p(x | N x = 0) = p(x) / p(N x = 0), where N x is a short Gaussian vector."""

    pytree_data_fields = ("_field",)
    pytree_aux_fields = ("_added",)

    def __init__(self, field: Field, rows: Rows) -> None:
        self._field = field
        self._added = _addition(field._normals, field._flat, rows)
        super().__init__(field.scale, self._added.normals, field._validate_args)

    @property
    def _parameters(self) -> tuple:
        return self._field._parameters

    @property
    def _flat(self) -> Rows:
        return self._field._flat[len(self._added.pin) :]

    def _log_standard(self, x: Vector, *parameters: Array) -> Array:
        _, root = self._whitened_rows(x, parameters)
        log_volume = jnp.sum(jnp.log(jnp.abs(jnp.diagonal(root)))) + self._added.log_pull
        return self._field._log_standard(x, *parameters) + log_volume

    def _colour(self, noise: Vector, *parameters: Array) -> Vector:
        basis, _ = self._whitened_rows(noise, parameters)
        x = self._field._colour(noise - basis @ (noise @ basis), *parameters)
        pin = self._added.pin.astype(x.dtype)
        return x - (pin @ x) @ self._field._flat[: len(pin)].astype(x.dtype)

    def _whitened_rows(self, like: Vector, parameters: tuple) -> tuple[Array, Array]:
        """The constraints as they act on the noise, in a QR factorisation."""
        _, pull = jax.vjp(lambda z: self._field._colour(z, *parameters), jnp.zeros_like(like))
        (rows,) = jax.vmap(pull)(self._added.rows.astype(like.dtype))
        return jnp.linalg.qr(rows.T)


class _Addition:
    """What some constraints add to a field's own.

    One of them may fix the flat direction f. It is `pin`, scaled so that `pin @ f` is one, and
    the other `rows` are orthogonal to f.
    """

    def __init__(self, own: Normals, flat: Rows, rows: Rows) -> None:
        _, sizes, rows = np.linalg.svd(rows - rows @ own.rows.T @ own.rows, full_matrices=False)
        rows = rows[sizes > 1e-7]
        self.normals = normals_of(np.vstack([own.rows, rows]), own.shape)
        self.rows, self.pin, self.log_pull = rows, flat[:0], 0.0
        if (pull := float(np.linalg.norm(rows @ flat.T))) > 1e-7:
            rotated = np.linalg.svd(rows @ flat.T)[0].T @ rows
            self.rows, self.pin = rotated[1:], rotated[:1] / (rotated[:1] @ flat.T)
            self.log_pull = math.log(pull)


_addition = remembered(_Addition)


def unconstrained(size: int) -> Normals:
    return normals_of(np.zeros((0, size)), (size,))
