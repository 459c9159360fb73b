"""Fields over the regions of a map."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike
from numpyro.distributions import Distribution, Normal, TransformedDistribution, constraints
from numpyro.distributions.transforms import Transform

from numpyro_ode.fields.constants import remembered
from numpyro_ode.fields.field import Field
from numpyro_ode.fields.graph import laplacian_of
from numpyro_ode.fields.subspace import Normals, support_of
from numpyro_ode.linalg.operator import Vector


class ICAR(Field):
    """Besag's intrinsic autoregression, which sums to zero in each component of the graph.

    Given its k neighbours, a value has their mean, and the variance `scale**2 / k`. An island has
    the variance `scale**2`.

    Args:
        graph: A `Graph`, a list of edges or an adjacency matrix.
        scaled: Whether `scale` is instead the geometric mean of the sds in each component.
    """

    pytree_aux_fields = ("scaled", "_laplacian")

    def __init__(
        self,
        graph: Any,
        scale: ArrayLike = 1.0,
        *,
        scaled: bool = False,
        validate_args: bool | None = None,
    ) -> None:
        self.scaled, self._laplacian = bool(scaled), laplacian_of(graph)
        super().__init__(scale, self._laplacian.normals, validate_args)

    def _log_standard(self, x: Vector) -> Array:  # type: ignore[override]
        laplacian = self._laplacian
        logdet = laplacian.factored.logdet + self.scaled * laplacian.log_inflation
        return (logdet - laplacian.precision.quadratic([1.0], x * self._stretch(x))) / 2

    def _colour(self, noise: Vector) -> Vector:  # type: ignore[override]
        laplacian = self._laplacian
        return laplacian.precision.unwhiten(laplacian.factored, noise) / self._stretch(noise)

    def _stretch(self, like: Vector) -> np.ndarray | float:
        return np.sqrt(self._laplacian.inflation).astype(like.dtype) if self.scaled else 1.0


class BYM2(TransformedDistribution):
    """Riebler, Sorbye, Simpson and Rue's blend of independent noise and a scaled `ICAR` field.

    A value has two rows, since only the pair has a sparse precision:

        effect, spatial = numpyro.sample("region", BYM2(graph, scale, mixing))

    Here `effect = scale * (sqrt(1 - mixing) * noise + sqrt(mixing) * spatial)`. NumPyro's
    `TransformReparam` samples `noise` instead of `effect`, which suits NUTS.
    """

    arg_constraints: dict[str, Any] = {  # noqa: RUF012
        "scale": constraints.positive,
        "mixing": constraints.unit_interval,
    }

    def __init__(
        self, graph: Any, scale: ArrayLike, mixing: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        self.scale, self.mixing = scale, mixing
        pair = _Pair(ICAR(graph, scaled=True, validate_args=validate_args))
        super().__init__(pair, _Blend(scale, mixing), validate_args=validate_args)

    @property
    def support(self) -> constraints.Constraint:
        return self.base_dist.support

    @property
    def mean(self) -> Array:
        return jnp.zeros(self.shape())


class _Pair(Distribution):
    """Standard normal noise, and a field."""

    pytree_data_fields = ("field",)

    def __init__(self, field: Field) -> None:
        self.field = field
        super().__init__((), (2, *field.event_shape))

    @property
    def support(self) -> constraints.Constraint:
        return support_of(_in_second_row(self.field._normals))

    @property
    def mean(self) -> Array:
        return jnp.zeros(self.shape())

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        assert key is not None
        first, second = jax.random.split(key)
        spatial = self.field.sample(second, sample_shape)
        return jnp.stack([jax.random.normal(first, spatial.shape), spatial], axis=-2)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        noise, spatial = jnp.unstack(value, axis=-2)
        return jnp.sum(Normal().log_prob(noise), axis=-1) + self.field.log_prob(spatial)


@remembered
def _in_second_row(normals: Normals) -> Normals:
    return Normals(np.hstack([0 * normals.rows, normals.rows]), (2, *normals.shape))


class _Blend(Transform):
    """From (noise, spatial) to (effect, spatial)."""

    domain = codomain = constraints.real_matrix  # type: ignore[assignment]

    def __init__(self, scale: ArrayLike, mixing: ArrayLike) -> None:
        self.scale, self.mixing = scale, mixing

    def __call__(self, x: Any) -> Array:
        (noise, spatial), (a, b) = jnp.unstack(x, axis=-2), self._weights()
        return jnp.stack(jnp.broadcast_arrays(a * noise + b * spatial, spatial), axis=-2)

    def _inverse(self, y: Any) -> Array:
        (effect, spatial), (a, b) = jnp.unstack(y, axis=-2), self._weights()
        return jnp.stack(jnp.broadcast_arrays((effect - b * spatial) / a, spatial), axis=-2)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        log_det = x.shape[-1] * jnp.log(self._weights()[0][..., 0])
        return jnp.broadcast_to(log_det, self.forward_shape(x.shape)[:-2])

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        batches = shape[:-2], jnp.shape(self.scale), jnp.shape(self.mixing)
        return (*jnp.broadcast_shapes(*batches), *shape[-2:])

    inverse_shape = forward_shape

    def tree_flatten(self) -> tuple:
        return (self.scale, self.mixing), (("scale", "mixing"), {})

    def _weights(self) -> tuple[Array, Array]:
        scale, mixing = jnp.expand_dims(self.scale, -1), jnp.expand_dims(self.mixing, -1)
        return scale * jnp.sqrt(1 - mixing), scale * jnp.sqrt(mixing)
