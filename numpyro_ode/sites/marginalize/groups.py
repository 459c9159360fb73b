"""Which independent group of latents each term belongs to, and sums of terms by group."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from numpyro_ode.indexing import gather
from numpyro_ode.sites.marginalize.terms import Key, LogTerms

NO_GROUP = -1


class Grouping:
    """`labels` gives each term its group, or `NO_GROUP` if it depends on no latent."""

    def __init__(self, labels: dict[Key, Int[np.ndarray, " terms"]], count: int) -> None:
        self._labels, self._count = labels, count

    def sum(self, logs: LogTerms) -> Float[Array, " groups"]:
        sums = [self._sum(self._labels[key], jnp.ravel(terms)) for key, terms in logs.items()]
        return sum(sums[1:], sums[0])

    def sum_outside(self, logs: LogTerms) -> Float[Array, ""]:
        """The sum of the terms that are in no group."""
        outside = {key: np.flatnonzero(labels == NO_GROUP) for key, labels in self._labels.items()}
        sums = (
            gather(jnp.ravel(logs[key]), rows).sum() for key, rows in outside.items() if len(rows)
        )
        return sum(sums, jnp.zeros(()))

    def _sum(self, labels: np.ndarray, terms: Array) -> Array:
        """A scatter would do, but is slow, and keeps XLA from compiling a loop as one kernel."""
        rows = np.flatnonzero(labels != NO_GROUP)
        rows = rows[np.argsort(labels[rows], kind="stable")]
        widths = np.bincount(labels[rows], minlength=self._count)
        is_used = np.arange(widths.max()) < widths[:, None]
        if is_used.all() and np.array_equal(rows, np.arange(len(terms))):
            return terms.reshape(is_used.shape).sum(axis=1)
        if is_used.size > 4 * len(terms) + 1024:
            return jax.ops.segment_sum(gather(terms, rows), labels[rows], self._count)
        table = np.zeros(is_used.shape, np.int32)
        table[is_used] = rows
        return jnp.where(is_used, gather(terms, table), 0).sum(axis=1)
