"""Sharing chains among the processes of `jax.distributed`, which all make the same call."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from numpyro_ode.infer.programs import Table

# The processes wait for one another, and exchange their draws, after this many.
_BLOCK = 100


def run_across_hosts(run: Callable, chains: list, count: int, sink: Callable) -> list:
    """Each process advances its share of the chains, and gives its `sink` the draws of all."""
    hosts, numbers = jax.process_count(), range(len(chains))
    # Shares must be equal to be exchanged, so a process that has too few repeats a chain.
    share = -(-len(chains) // hosts)
    mine = [(jax.process_index() + hosts * place) % len(chains) for place in range(share)]

    def pick(tree: PyTree, number: int) -> Any:
        return jax.tree.map(lambda a: a[number % hosts, number // hosts], tree)

    for start in range(0, count, _BLOCK):
        size = min(_BLOCK, count - start)
        table = Table(share, size)
        ends = run([(number, chains[number]) for number in mine], size, table.write)
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *ends)
        states, draws = multihost_utils.process_allgather((stacked, table.columns))
        chains = [pick(states, number) for number in numbers]
        for number in numbers:
            sink(number, start, pick(draws, number))
    return chains
