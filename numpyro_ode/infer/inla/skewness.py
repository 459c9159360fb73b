"""Each latent's skewness at a node.

With v the covariance's column i over its sd, entry i of H^-1 T[v, v] is the skewness times the sd.
Latents in different independent groups can share one v exactly. In a large field, latents that lie
far apart share one too, which keeps the cost in proportion to the field's.
"""

import numpy as np

from numpyro_ode.infer.inla.cubature import far_apart
from numpyro_ode.infer.inla.nodes import Node
from numpyro_ode.infer.inla.transport import Transport
from numpyro_ode.infer.workers import in_threads
from numpyro_ode.linalg import Structure
from numpyro_ode.linalg.choice import rank_in_group
from numpyro_ode.sites.marginalize.coordinates import Layout

_MOST_EXACT = 512
# A prime, so that it shares no period with the rows of a lattice.
_STRIDE = 127
_SMALL_SITE = 32


def colours_of(structure: Structure, layout: Layout) -> np.ndarray:
    """Latents of one colour share a probe."""
    colours = rank_in_group(structure.groups)
    if colours.max() < _MOST_EXACT:
        return colours
    # An intercept is correlated with everything, so each entry of a small site has its own.
    is_alone = np.concatenate([np.full(s.size, s.size <= _SMALL_SITE) for s in layout.latents])
    return np.where(is_alone, _STRIDE - 1 + np.cumsum(is_alone), np.arange(len(colours)) % _STRIDE)


def skewnesses(
    transport: Transport,
    nodes: list[Node],
    places: np.ndarray,
    weights: np.ndarray,
    colours: np.ndarray,
    budget: int,
) -> np.ndarray:
    """For each node and latent. `budget` probes are spent, and other nodes copy their nearest."""
    count = int(colours.max()) + 1
    chosen, lenders = far_apart(places, weights, max(1, budget // count))
    found = np.zeros((len(chosen), len(colours)))

    def probe(job: tuple[int, int]) -> None:
        node, first = nodes[chosen[job[0]]], job[1]
        mode, shift, sd = np.asarray(node.mode), np.asarray(node.shift), sds_of(node)
        is_probed = colours == np.arange(first, min(first + transport.capacity, count))[:, None]
        rows, own = np.nonzero(is_probed & (sd > 0))
        forces = np.zeros(is_probed.shape)
        forces[rows, own] = 1 / sd[own]
        moved = transport(node, np.tile(node.position, (len(forces), 1)), forces, as_forces=True)
        v = moved.gaussian[rows, own]
        bend = moved.latents[rows, own] - mode[own] - v - 2 * shift[own] / 3
        # Correlated latents of one colour lengthen each other's v.
        found[job[0], own] = 6 * bend / sd[own] / np.maximum(v / sd[own], 1) ** 2

    firsts = range(0, count, transport.capacity)
    in_threads(probe, [(index, first) for index in range(len(chosen)) for first in firsts])
    return np.nan_to_num(found)[lenders]


def sds_of(node: Node) -> np.ndarray:
    """A constraint can fix a latent, whose variance is then round-off of either sign."""
    return np.sqrt(np.maximum(np.asarray(node.variances), 0))
