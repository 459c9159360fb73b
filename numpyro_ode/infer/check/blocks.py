"""What Laplace's approximation leaves out of each block's integral, by importance sampling.

One weight for all the latents together degenerates as blocks are added. Here each block averages
weights of its own, and many blocks use the same noise at every draw of the kept sites. The
estimate is then smooth in those, and its error shifts them no more with a thousand blocks than
with ten.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import ndtri

from numpyro_ode.infer.density import Density
from numpyro_ode.infer.rows import Table
from numpyro_ode.infer.searched import Searches
from numpyro_ode.infer.workers import in_threads
from numpyro_ode.sites.marginalize import Conditional

# Up to so many blocks, fresh noise at each draw is quiet enough, and Pareto's k can judge it.
_FEW = 10
# One proposal in so many is wider than the Gaussian, whose tails may be too light.
_WIDE = 4


class Blocks(NamedTuple):
    """At one or more draws of the kept sites."""

    log_ratio: Any
    """The log of the exact marginal density over Laplace's."""
    effective: Any
    """The effective number of proposals, in a block that is worse than nine in ten."""
    latents: dict[str, Any]
    """One of the proposals for each block, picked by weight, in unconstrained coordinates."""
    means: dict[str, Any]
    modes: dict[str, Any]


def weigh_blocks(
    density: Density, positions: np.ndarray, count: int, rng: np.random.Generator
) -> Blocks:
    """Weigh about `count` proposals for each block, at each position of a marginal model."""
    assert density.marginal is not None
    size, groups = density.marginal.structure.size, density.marginal.structure.n_groups
    pairs = -(-count // (2 * _WIDE))
    is_wide = np.arange(2 * _WIDE * pairs) < 2 * pairs

    def noise(rng: np.random.Generator) -> np.ndarray:
        return np.vstack([_stratified(n, size, rng) for n in (pairs, (_WIDE - 1) * pairs)])

    def weigh(position: Array, lent: Any, noise: Array, pick: Array, floats: list) -> tuple:
        conditional = searches.traced(position, lent, floats).conditional
        return _weigh(conditional, noise, is_wide, pick), conditional.mode

    common, searches = jax.device_put(noise(rng)), Searches(density, len(positions))
    shapes = density.position, searches.shapes(), common, np.zeros(groups), density.floats
    run = density.program(
        ("blocks", pairs, searches.is_borrowed), lambda: jax.jit(weigh).trace(*shapes)
    )
    middle = np.median(positions, axis=0)
    there, mode = run(middle, searches.lent(middle), common, np.zeros(groups))
    if np.isfinite(there.log_ratio):
        density.start_inner_searches_at(mode)
    table, streams = Table(len(positions)), rng.spawn(len(positions))

    def write(row: int) -> None:
        own = common if groups > _FEW else noise(streams[row])
        position, pick = positions[row], streams[row].random(groups)
        blocks, _ = run(position, searches.lent(position), own, pick)
        table.write((), row, jax.tree.map(lambda leaf: np.asarray(leaf)[None], blocks))

    in_threads(write, range(len(positions)))
    return table.columns


def _stratified(pairs: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Standard normal rows in mirrored pairs. Each column has one in each slice of equal mass."""
    slices = rng.permuted(np.broadcast_to(np.arange(pairs)[:, None], (pairs, size)), axis=0)
    half = ndtri((slices + 1 - rng.random(slices.shape)) / (2 * pairs))
    half *= rng.choice([-1, 1], slices.shape)
    return np.vstack([half, -half])


def _weigh(
    conditional: Conditional,
    noise: Float[Array, "proposals size"],
    is_wide: np.ndarray,
    pick: Float[Array, " groups"],
) -> Blocks:
    cholesky, mode = conditional.cholesky, conditional.mode
    structure = cholesky.matrix.structure
    if conditional.log_marginals is None:
        total, spread = (lambda x: jnp.sum(x, keepdims=True)), (lambda x: x)
        width, log_det = jnp.full(1, structure.dimension), cholesky.logdet()
        log_marginal, pick = conditional.log_marginal, pick[:1]
    else:
        total, spread = structure.sum_groups, structure.spread
        width, log_det = total(jnp.ones_like(mode)), cholesky.logdets()
        log_marginal = conditional.log_marginals
    stretch = 1 + 1.5 / jnp.sqrt(width)

    def propose(row: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        offset = cholesky.unwhiten(row[0]) * jnp.where(row[1], spread(stretch), 1)
        return (
            offset,
            total(offset * cholesky.matrix.mv(offset)),
            conditional.log_joints(mode + offset),
        )

    offsets, squares, log_joints = jax.lax.map(propose, (noise, is_wide))
    narrow, wide = -squares / 2, -squares / (2 * stretch**2) - width * jnp.log(stretch)
    log_q = jnp.logaddexp(narrow + np.log(_WIDE - 1), wide)
    log_scale = log_marginal + (log_det - width * np.log(2 * np.pi)) / 2
    log_weights = jnp.where(jnp.isnan(log_joints), -jnp.inf, log_joints - log_scale - log_q)
    # Dividing by the same estimate of the Gaussian's own mass leaves no error where it is exact.
    log_ratios = jax.nn.logsumexp(log_weights, axis=0) - jax.nn.logsumexp(narrow - log_q, axis=0)

    weights = jax.nn.softmax(log_weights, axis=0)
    chosen = jnp.sum(jnp.cumsum(weights, axis=0)[:-1] < pick, axis=0)

    def average(weights: Array) -> dict[str, Array]:
        return conditional.unravel(mode + jnp.sum(jax.vmap(spread)(weights) * offsets, axis=0))

    return Blocks(
        jnp.sum(log_ratios),
        jnp.sort(1 / jnp.sum(weights**2, axis=0))[len(width) // 10],
        average(np.arange(len(noise))[:, None] == chosen),
        average(weights),
        conditional.unravel(mode),
    )
