"""The three ways to integrate over the hyperparameters."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, ndtr, ndtri, softmax

from numpyro_ode.infer.density import Evaluate, Point
from numpyro_ode.infer.inla.axes import Axes, Rows, least_gaussian_first
from numpyro_ode.infer.inla.cubature import central_composite, evenly, thinned
from numpyro_ode.infer.inla.lattice import Mesh, explore
from numpyro_ode.infer.search import Peak
from numpyro_ode.infer.workers import on_all_hosts

# From points in the unit cube to positions, and the log density of these.
type Quantiles = Callable[[Rows], tuple[Rows, np.ndarray]]

# By whether evaluations are costly.
_MESHES = {False: Mesh(step=0.75, depth=8.0), True: Mesh(step=1.4, depth=3.0)}
_CHECKS, _FIRST_CHECKS = {False: 256, True: 32}, 8
# Log ratios that lie this close call for no more evaluations.
_AGREEMENT = 0.1
_THINNED_DEGREES = {1: 6, 2: 4, 3: 3}
_LEAST_WEIGHT = 1e-6
AMPLE_EFFICIENCY = 0.9
# A grid with a lower efficiency is made again, unless it has this many nodes already.
_RESOLVED, _MOST_REFINED = 0.97, 300


class Design(NamedTuple):
    points: list[Point]
    weights: np.ndarray
    """The latents' marginals are a mixture over `points`, with these."""
    quantiles: Quantiles
    """The smooth approximation to the hyperparameters' posterior."""
    log_ratios: np.ndarray
    """Of the marginal model's density to that approximation's, at points that follow it."""
    log_evidence: float
    defect: float = 0.0


def grid(evaluate: Evaluate, peak: Peak, is_costly: bool) -> Design:
    """The trapezoidal rule, which converges exponentially fast."""
    axes = Axes.measure(evaluate, peak.point, np.linalg.cholesky(peak.factor @ peak.factor.T))
    mesh = _MESHES[is_costly]
    design = _grid(evaluate, peak, is_costly, axes, mesh)
    if efficiency_of(design.log_ratios) < _RESOLVED and len(design.points) < _MOST_REFINED:
        # The density has a feature between the nodes.
        return _grid(evaluate, peak, is_costly, axes, Mesh(mesh.step / 3, mesh.depth))
    return design


def _grid(evaluate: Evaluate, peak: Peak, is_costly: bool, axes: Axes, mesh: Mesh) -> Design:
    size = len(peak.factor)
    lattice = explore(evaluate, axes, range(size), mesh)

    def quantiles(uniforms: Rows) -> tuple[Rows, np.ndarray]:
        u, log_density = lattice.quantiles(uniforms)
        return axes.place(u), log_density - axes.log_jacobian(u)

    weights = lattice.weights
    if is_costly:
        weights = thinned(lattice.nodes, weights, _THINNED_DEGREES[size])
    points, weights = _heavy(lattice.points, weights)
    for count in [_FIRST_CHECKS] * is_costly + [_CHECKS[is_costly]]:
        _, log_ratios = _compare(evaluate, peak, points, quantiles, evenly(size, count))
        if np.ptp(log_ratios) < _AGREEMENT:
            break
    return Design(points, weights, quantiles, log_ratios, lattice.log_integral, lattice.defect)


def composite(evaluate: Evaluate, peak: Peak, is_costly: bool) -> Design:
    """The product of the profiles along the axes, moved to match importance-weighted moments.

    The nodes are a central composite design, mapped to that approximation.
    """
    size, origin = len(peak.factor), peak.point
    factor = least_gaussian_first(evaluate, origin, peak.factor @ peak.factor.T)
    axes = Axes.measure(evaluate, origin, factor)
    profiles = [explore(evaluate, axes, [axis], _MESHES[is_costly]) for axis in range(size)]

    def product(uniforms: Rows) -> tuple[Rows, np.ndarray]:
        parts = [profile.quantiles(uniforms[:, [i]]) for i, profile in enumerate(profiles)]
        u = np.hstack([part[0] for part in parts])
        return axes.place(u), sum(part[1] for part in parts) - axes.log_jacobian(u)

    uniforms = evenly(size, 2 ** max(8 if is_costly else 10, (16 * size - 1).bit_length()))
    quantiles: Quantiles = product
    _, log_ratios = _compare(evaluate, peak, [origin], quantiles, uniforms)
    quantiles = _matched(quantiles, uniforms, log_ratios, factor)
    if efficiency_of(log_ratios) < AMPLE_EFFICIENCY:  # Otherwise these ratios vouch for it too.
        _, log_ratios = _compare(evaluate, peak, [origin], quantiles, uniforms)

    nodes, weights = central_composite(size)
    points, at_nodes = _compare(evaluate, peak, [origin], quantiles, ndtr(nodes))
    points, weights = _heavy(points, weights * np.isfinite(at_nodes))
    log_evidence = float(logsumexp(log_ratios) - np.log(len(log_ratios)))
    return Design(points, weights, quantiles, log_ratios, log_evidence)


def empirical_bayes(evaluate: Evaluate, peak: Peak, is_costly: bool) -> Design:
    """One node, at the mode. The hyperparameters are Gaussian on skewed axes."""
    axes = Axes.measure(evaluate, peak.point, np.linalg.cholesky(peak.factor @ peak.factor.T))

    def quantiles(uniforms: Rows) -> tuple[Rows, np.ndarray]:
        u = ndtri(uniforms)
        return axes.place(u), -np.sum(u**2 + np.log(2 * np.pi), 1) / 2 - axes.log_jacobian(u)

    uniforms = evenly(len(peak.factor), _CHECKS[is_costly])
    _, log_ratios = _compare(evaluate, peak, [peak.point], quantiles, uniforms)
    log_evidence = float(peak.point.log_density + peak.log_volume)
    return Design([peak.point], np.ones(1), quantiles, log_ratios, log_evidence)


def efficiency_of(log_ratios: np.ndarray) -> float:
    """The effective share of importance draws."""
    return float(1 / np.sum(softmax(log_ratios) ** 2) / len(log_ratios))


def nearest(peak: Peak, points: list[Point], positions: Rows) -> np.ndarray:
    """Which of `points` is nearest to each position, in standard deviations."""
    known, wanted = whitened(peak, [p.position for p in points]), whitened(peak, positions)
    return np.argmin(np.sum(known**2, axis=1) - 2 * wanted @ known.T, axis=1)


def whitened(peak: Peak, positions: Rows | list) -> Rows:
    return np.linalg.solve(peak.factor, (positions - peak.point.position).T).T


def _compare(
    evaluate: Evaluate, peak: Peak, known: list[Point], quantiles: Quantiles, uniforms: Rows
) -> tuple[list[Point], np.ndarray]:
    positions, log_densities = quantiles(uniforms)
    starts = [known[i] for i in nearest(peak, known, positions)]
    points = on_all_hosts(lambda job: evaluate(*job), zip(positions, starts, strict=True))
    return points, np.array([point.log_density for point in points]) - log_densities


def _matched(
    quantiles: Quantiles, uniforms: Rows, log_ratios: np.ndarray, factor: np.ndarray
) -> Quantiles:
    """Follow `quantiles` with the affine map from its points' plain moments to the weighted ones.

    The map is triangular along the columns of `factor`, so the first axis keeps its shape.
    """
    z = np.linalg.solve(factor, quantiles(uniforms)[0].T).T
    weights = softmax(log_ratios)
    # Truncation keeps a few heavy points from collapsing the covariance.
    weights = np.minimum(weights, len(weights) ** -0.5)
    plain, weighted = (
        np.linalg.cholesky(np.atleast_2d(np.cov(z.T, aweights=w, bias=True)))
        for w in (None, weights + 1e-6 / len(weights))
    )
    matrix = factor @ weighted @ np.linalg.inv(factor @ plain)
    before, after = factor @ z.mean(axis=0), factor @ np.average(z, axis=0, weights=weights)

    def moved(uniforms: Rows) -> tuple[Rows, np.ndarray]:
        positions, log_densities = quantiles(uniforms)
        return after + (positions - before) @ matrix.T, log_densities - np.linalg.slogdet(matrix)[1]

    return moved


def _heavy(points: list[Point], weights: np.ndarray) -> tuple[list[Point], np.ndarray]:
    kept = np.flatnonzero(weights > _LEAST_WEIGHT)
    return [points[i] for i in kept], weights[kept] / weights[kept].sum()
