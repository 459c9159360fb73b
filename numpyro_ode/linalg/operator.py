"""A symmetric matrix with a known structure, and its Cholesky factorisation."""

import abc
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

type Vector = Float[Array, " size"]
type Entries = PyTree[Float[Array, "..."]]
type Factors = PyTree[Float[Array, "..."]]

# More products than this are taken in batches, since each holds a copy of `mv`'s workspace.
_BATCH = 128


def products(mv: Callable[[Vector], Array], probes: Float[Array, "count size"]) -> Array:
    """`mv` of each probe."""
    count = len(probes)
    if count <= _BATCH:
        return jax.vmap(mv)(probes)
    steps = -(-count // _BATCH)
    padded = jnp.pad(probes, ((0, -count % steps), (0, 0))).reshape(steps, -1, probes.shape[1])
    return lax.map(jax.checkpoint(jax.vmap(mv)), padded).reshape(-1, probes.shape[1])[:count]


class Structure(abc.ABC):
    """Where a symmetric matrix may be nonzero, and the algorithms that suit that pattern.

    A structure is static: it holds no traced value, and is hashable. Its rows fall into
    `n_groups` independent groups, which no entry links. Most structures have one.

    The abstract methods work on the bare arrays of a `Symmetric` and of its `Cholesky`. Entries
    cover both triangles.
    """

    size: int

    @property
    def n_groups(self) -> int:
        return 1

    @property
    def groups(self) -> Int[np.ndarray, " size"]:
        """The group of each row."""
        return np.zeros(self.size, np.int32)

    @property
    def dimension(self) -> int:
        """Of the space on which the matrix acts, which constraints make less than `size`."""
        return self.size

    @property
    def n_probes(self) -> int:
        return len(jax.eval_shape(lambda: self.probes(np.float32)))

    def sum_groups(self, x: Vector) -> Float[Array, " groups"]:
        """The sum of `x` over the rows of each group."""
        return jnp.sum(x, keepdims=True)

    def spread(self, per_group: Array) -> Array:
        """Give each row the value of its group."""
        return jnp.broadcast_to(per_group, (self.size,))

    def assemble(self, mv: Callable[[Vector], Vector], dtype: DTypeLike) -> "Symmetric":
        """Build the matrix from its products with a few vectors."""
        return Symmetric(self, self.unpack(products(mv, self.probes(dtype))))

    @abc.abstractmethod
    def probes(self, dtype: DTypeLike) -> Float[Array, "colours size"]:
        """Vectors whose products with the matrix determine it."""

    @abc.abstractmethod
    def unpack(self, products: Float[Array, "colours size"]) -> Entries:
        """The entries, from the matrix's products with the probes."""

    @abc.abstractmethod
    def mv(self, entries: Entries, x: Vector) -> Vector:
        """A x."""

    @abc.abstractmethod
    def diagonal(self, entries: Entries) -> Vector:
        """The diagonal of A."""

    @abc.abstractmethod
    def shift(self, entries: Entries, amount: Vector) -> Entries:
        """A + diag(amount)."""

    def inner(self, a: Entries, b: Entries) -> Float[Array, " groups"]:
        """trace(A B) within each group."""
        sums = jax.tree.map(lambda a, b: jnp.sum(a * b), a, b)
        return jnp.sum(jnp.stack(jax.tree.leaves(sums)), keepdims=True)

    def add_outer(self, entries: Entries, a: Array, b: Array) -> Entries:
        """A + a^T b on the pattern, for `a` and `b` of shape (rank, size)."""

        def bilinear(entries: Entries) -> Array:
            return jnp.sum(a * jax.vmap(self.mv, (None, 0))(entries, b))

        return jax.tree.map(jnp.add, entries, jax.grad(bilinear)(entries))

    @abc.abstractmethod
    def factorise(self, entries: Entries) -> Factors:
        """L, where A = L L^T and L is triangular in some order of the rows."""

    @abc.abstractmethod
    def logdets(self, factors: Factors) -> Float[Array, " groups"]:
        """log det A for each group; not finite where A isn't positive definite."""

    @abc.abstractmethod
    def forward(self, factors: Factors, b: Vector) -> Vector:
        """L^-1 b."""

    @abc.abstractmethod
    def backward(self, factors: Factors, b: Vector) -> Vector:
        """L^-T b."""

    @abc.abstractmethod
    def selected_inverse(self, factors: Factors) -> Entries:
        """The entries of A^-1 that lie on the pattern."""


class Symmetric(lx.AbstractLinearOperator):
    """A symmetric matrix that acts on flat vectors, as a lineax operator."""

    structure: Structure = eqx.field(static=True)
    entries: Entries

    @property
    def dtype(self) -> np.dtype:
        return jax.tree.leaves(self.entries)[0].dtype

    def mv(self, vector: Vector) -> Vector:
        return self.structure.mv(self.entries, vector)

    def diagonal(self) -> Vector:
        return self.structure.diagonal(self.entries)

    def shift(self, amount: Float[ArrayLike, " #size"]) -> "Symmetric":
        """Add a scalar or a vector to the diagonal."""
        vector = jnp.broadcast_to(jnp.asarray(amount, self.dtype), (self.structure.size,))
        return Symmetric(self.structure, self.structure.shift(self.entries, vector))

    def factor(self) -> "Cholesky":
        """Factorise. This never raises: read `positive` on the result."""
        return Cholesky(self, self.structure.factorise(lax.stop_gradient(self.entries)))

    def as_matrix(self) -> Float[Array, "size size"]:
        return jax.vmap(self.mv)(jnp.eye(self.structure.size, dtype=self.dtype))

    def transpose(self) -> "Symmetric":
        return self

    def in_structure(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.structure.size,), self.dtype)

    def out_structure(self) -> jax.ShapeDtypeStruct:
        return self.in_structure()


lx.is_symmetric.register(Symmetric, lambda _: True)
lx.diagonal.register(Symmetric, Symmetric.diagonal)
for _unchanged in (lx.linearise, lx.materialise, lx.conj):
    _unchanged.register(Symmetric, lambda operator: operator)
for _unknown in (
    lx.has_unit_diagonal,
    lx.is_diagonal,
    lx.is_tridiagonal,
    lx.is_lower_triangular,
    lx.is_upper_triangular,
    lx.is_positive_semidefinite,
    lx.is_negative_semidefinite,
):
    _unknown.register(Symmetric, lambda _: False)


class Cholesky(eqx.Module):
    """The factorisation A = L L^T. Every method is differentiable in `matrix`, to any order.

    Results are not finite in a group that isn't positive definite, and unaffected in the others.
    """

    matrix: Symmetric
    factors: Factors

    @property
    def positive(self) -> Bool[Array, " groups"]:
        """Whether each independent group is positive definite."""
        return jnp.isfinite(self.matrix.structure.logdets(self.factors))

    def solve(self, b: Vector) -> Vector:
        """A^-1 b."""
        structure = self.matrix.structure

        def solve(_: Any, b: Vector) -> Vector:
            return structure.backward(self.factors, structure.forward(self.factors, b))

        return lax.custom_linear_solve(self.matrix.mv, b, solve, symmetric=True)

    def logdets(self) -> Float[Array, " groups"]:
        """The log determinant of each independent group."""
        return _logdets(self.matrix.structure, self.matrix.entries, self.factors)

    def logdet(self) -> Float[Array, ""]:
        return jnp.sum(self.logdets())

    def unwhiten(self, noise: Vector) -> Vector:
        """L^-T noise, which takes a standard normal vector to one with precision A."""
        return self._apply(self.matrix.structure.backward, jnp.asarray(noise))

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Float[Array, "*shape size"]:
        """Draws from the Gaussian with mean zero and precision A."""
        noise = jax.random.normal(key, (*shape, self.matrix.structure.size), self.matrix.dtype)
        return jnp.vectorize(self.unwhiten, signature="(n)->(n)")(noise)

    def selected_inverse(self) -> Symmetric:
        """The entries of A^-1 on the pattern of A, and zero elsewhere."""
        structure = self.matrix.structure
        return Symmetric(structure, self._apply(structure.selected_inverse))

    def variances(self) -> Vector:
        """The diagonal of A^-1."""
        return self.selected_inverse().diagonal()

    def _apply(self, method: Callable, *args: Array) -> Any:
        return _apply(self.matrix.structure, method, self.matrix.entries, self.factors, args)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _apply(
    structure: Structure, method: Callable, entries: Entries, factors: Factors, args: tuple
) -> Any:
    """`method(factors, *args)`. The factors carry no tangent, so the rule goes by the entries."""
    return method(factors, *args)


@_apply.defjvp
def _apply_jvp(structure: Structure, method: Callable, primals: tuple, tangents: tuple) -> Any:
    def from_entries(entries: Entries, args: tuple) -> Any:
        return method(structure.factorise(entries), *args)

    return jax.jvp(from_entries, primals[::2], tangents[::2])


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _logdets(structure: Structure, entries: Entries, factors: Factors) -> Array:
    return structure.logdets(factors)


@_logdets.defjvp
def _logdets_jvp(structure: Structure, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    inverse = _apply(structure, structure.selected_inverse, *primals, ())
    return _logdets(structure, *primals), structure.inner(inverse, tangents[0])
