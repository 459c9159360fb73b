"""Any sparsity pattern, factorised by the plan of `elimination`."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float
from scipy import sparse

from numpyro_ode.indexing import add_at, gather
from numpyro_ode.linalg import columns, triangular
from numpyro_ode.linalg.colouring import colour_symmetric
from numpyro_ode.linalg.elimination import Stage, plan_elimination
from numpyro_ode.linalg.operator import Structure, Vector

# For each stage: the root on each panel's pivots, and the transpose of L's rows below them.
type _Panels = tuple[Float[Array, "*steps batch width width"], Float[Array, "*steps batch width _"]]
type _Factors = tuple[columns.Factor, list[_Panels]]


def symmetric_pattern(matrix: Any) -> sparse.csr_array:
    """Where a square matrix or its transpose is nonzero, and the diagonal."""
    pattern = sparse.csr_array(matrix) != 0
    if pattern.ndim != 2 or pattern.shape[0] != pattern.shape[1]:
        raise ValueError(f"A sparsity pattern must be square, but has shape {pattern.shape}.")
    pattern = sparse.csr_array(pattern + pattern.T + sparse.eye_array(pattern.shape[0], dtype=bool))
    pattern.sort_indices()
    return pattern


class Sparse(Structure):
    """The nonzeros of `pattern`, a SciPy or dense matrix. The entries are in row-major order."""

    def __init__(self, pattern: Any) -> None:
        pattern = symmetric_pattern(pattern)
        self.size = pattern.shape[0]
        self._rows, self._columns = (index.astype(np.int32) for index in pattern.tocoo().coords)
        self._diagonal = np.flatnonzero(self._rows == self._columns)
        self._plan = plan_elimination(pattern)
        self._colours, self._sources = colour_symmetric(pattern)

    def __repr__(self) -> str:
        return f"Sparse(size={self.size}, entries={len(self._rows)})"

    def probes(self, dtype: DTypeLike) -> Array:
        return (self._colours == jnp.arange(self._colours.max() + 1)[:, None]).astype(dtype)

    def unpack(self, products: Array) -> Array:
        return gather(products.ravel(), self._sources)

    def mv(self, entries: Array, x: Vector) -> Vector:
        products = entries * gather(x, self._columns)
        return add_at(jnp.zeros(self.size, products.dtype), self._rows, products)

    def diagonal(self, entries: Array) -> Vector:
        return gather(entries, self._diagonal)

    def shift(self, entries: Array, amount: Vector) -> Array:
        return add_at(entries, self._diagonal, amount)

    def factorise(self, entries: Array) -> _Factors:
        plan = self._plan
        lower = np.flatnonzero(self._rows >= self._columns)
        # Fill is read from an appended zero, and the padding's pivots from a one.
        sources = np.full(plan.storage, len(entries), np.int32)
        sources[plan.pivots] += 1
        sources[plan.positions[lower]] = lower
        storage = gather(jnp.append(entries, np.array([0, 1], entries.dtype)), sources)
        storage, first = columns.eliminate(plan.columns, storage)
        factors = []
        for stage in plan.stages:
            storage, panels = _sweep(_eliminate, stage, storage, stage.targets)
            factors.append(panels)
        return first, factors

    def logdets(self, factors: _Factors) -> Array:
        logs = [triangular.log_pivots(root).sum() for root, _ in factors[1]]
        return self.sum_groups(jnp.stack([-2 * jnp.log(factors[0].scale).sum(), *logs]))

    def forward(self, factors: _Factors, b: Vector) -> Vector:
        x, *solved = columns.forward(self._plan.columns, factors[0], self._padded(b))
        for stage, panels in zip(self._plan.stages, factors[1], strict=True):
            x, part = _sweep(_forward, stage, x, stage.rows, panels)
            solved.append(part.ravel())
        return gather(jnp.concatenate(solved), self._plan.slots)

    def backward(self, factors: _Factors, b: Vector) -> Vector:
        x = self._padded(b)
        for stage, panels in zip(self._plan.stages[::-1], factors[1][::-1], strict=True):
            x, _ = _sweep(_backward, stage, x, stage.rows, panels, reverse=True)
        return gather(columns.backward(self._plan.columns, factors[0], x), self._plan.slots)

    def selected_inverse(self, factors: _Factors) -> Array:
        storage = jnp.zeros(self._plan.storage, factors[0].scale.dtype)
        for stage, panels in zip(self._plan.stages[::-1], factors[1][::-1], strict=True):
            storage, _ = _sweep(_invert, stage, storage, stage.targets, panels, reverse=True)
        return gather(columns.invert(self._plan.columns, factors[0], storage), self._plan.positions)

    def _padded(self, x: Vector) -> Array:
        sources = np.full(len(self._plan.pivots) + 1, self.size, np.int32)
        sources[self._plan.slots] = np.arange(self.size)
        return gather(jnp.pad(x, (0, 1)), sources)


def _sweep(step: Any, stage: Stage, state: Array, *inputs: Any, reverse: bool = False) -> Any:
    """Run `step(stage, state, (index, *inputs))` over the steps of a stage."""
    indices = np.arange(len(stage.rows), dtype=np.int32)
    return lax.scan(partial(step, stage), state, (indices, *inputs), reverse=reverse)


def _eliminate(stage: Stage, storage: Array, inputs: tuple) -> tuple[Array, _Panels]:
    step, targets = inputs
    _, batch, reach = stage.rows.shape
    length = batch * (stage.width + reach) * stage.width
    panels = lax.dynamic_slice_in_dim(storage, stage.offset + step * length, length)
    # Fused into the update below, this read would make XLA copy all the storage at every step.
    panels = lax.optimization_barrier(panels).reshape(batch, -1, stage.width)
    root = triangular.root(panels[:, : stage.width])
    below = triangular.forward(root, panels[:, stage.width :].mT)
    update = triangular.matmul(below.mT, below).reshape(batch, -1)
    lower = np.flatnonzero(np.tri(reach, dtype=bool)).astype(np.int32)
    return add_at(storage, targets, -gather(update, lower)), (root, below)


def _invert(stage: Stage, storage: Array, inputs: tuple) -> tuple[Array, None]:
    """Takahashi's recursion: the inverse on a panel, from the inverse on the rows below it."""
    step, targets, (root, below) = inputs
    index = np.arange(stage.rows.shape[-1], dtype=np.int32)
    high, low = np.maximum.outer(index, index), np.minimum.outer(index, index)
    later = gather(gather(storage, targets), high * (high + 1) // 2 + low)
    weights = triangular.backward(root, below)
    side = -triangular.matmul(later, weights.mT)
    top = triangular.inverse(root) - triangular.matmul(weights, side)
    panels = lax.optimization_barrier(jnp.concatenate([top, side], axis=1).ravel())
    return lax.dynamic_update_slice(storage, panels, [stage.offset + step * len(panels)]), None


def _pivot_values(stage: Stage, x: Array, step: Array) -> tuple[Array, Array]:
    """Where a step's pivots start in the padded vector `x`, and their values as columns."""
    length = stage.rows.shape[1] * stage.width
    start = stage.first_slot + step * length
    return start, lax.dynamic_slice_in_dim(x, start, length).reshape(-1, stage.width, 1)


def _forward(stage: Stage, x: Array, inputs: tuple) -> tuple[Array, Array]:
    step, rows, (root, below) = inputs
    solved = lax.optimization_barrier(triangular.forward(root, _pivot_values(stage, x, step)[1]))
    return add_at(x, rows, -triangular.matmul(below.mT, solved)[..., 0]), solved


def _backward(stage: Stage, x: Array, inputs: tuple) -> tuple[Array, None]:
    step, rows, (root, below) = inputs
    start, values = _pivot_values(stage, x, step)
    solved = triangular.backward(
        root, values - triangular.matmul(below, gather(x, rows)[..., None])
    )
    return lax.dynamic_update_slice(x, lax.optimization_barrier(solved.ravel()), [start]), None
