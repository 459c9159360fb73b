"""Assemble a Hessian term by term, where each term involves few latents but each latent many terms.

With crossed effects, coloured products would need a colour for almost every level. But a term
touches one level of each factor, so a second derivative along each pair of factors gives every
term's own small Hessian.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool
from scipy import sparse

from numpyro_ode.indexing import add_at, gather
from numpyro_ode.linalg.colouring import colour_columns, colour_symmetric
from numpyro_ode.linalg.operator import Vector, products
from numpyro_ode.linalg.sparse import symmetric_pattern
from numpyro_ode.sites.marginalize.terms import Key, LogTerms, flatten, total


class Elements:
    """Gives the entries of `Sparse(pattern)`.

    Args:
        keys: The terms that are taken one by one.
        jacobian: The latents that each of them touches.
        rest: The pattern of the other terms' Hessian, which is taken from coloured products.
    """

    def __init__(self, keys: list[Key], jacobian: sparse.csr_array, rest: sparse.csr_array) -> None:
        self.keys = keys
        count, size = jacobian.shape
        colours = colour_columns(jacobian)
        self._directions = _indicators(colours)
        self._pairs = np.tril_indices(len(self._directions))
        # Each pair of entries in one row of the Jacobian.
        terms, latents = jacobian.tocoo().coords
        owners = sparse.csr_array((np.ones(len(terms), bool), (np.arange(len(terms)), terms)))
        first, second = (owners @ owners.T).tocoo().coords
        rows, columns = latents[first], latents[second]
        high, low = np.sort([colours[rows], colours[columns]], axis=0)[::-1]
        self._sources = (high * (high + 1) // 2 + low) * count + terms[first]

        rest_colours, self._rest_sources = colour_symmetric(rest)
        self._probes = _indicators(rest_colours)
        own = sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=(size, size))
        self.pattern = symmetric_pattern(own + rest)
        places = np.ravel_multi_index(self.pattern.tocoo().coords, (size, size))
        self._targets, self._rest_targets = (
            np.searchsorted(places, np.ravel_multi_index(coords, (size, size))).astype(np.int32)
            for coords in ((rows, columns), rest.tocoo().coords)
        )

    @property
    def cost(self) -> int:
        """In products with the Hessian."""
        return len(self._pairs[0]) + len(self._probes)

    def entries(self, logs: Callable[[Vector], LogTerms], x: Vector) -> Array:
        """Of the Hessian of minus the sum of `logs`."""

        def chosen(x: Vector, wanted: bool) -> LogTerms:
            return {key: term for key, term in logs(x).items() if (key in self.keys) == wanted}

        def second_derivative(a: Vector, b: Vector) -> Array:
            def slope(x: Vector) -> Array:
                return jax.jvp(lambda x: flatten(chosen(x, True)), (x,), (a,))[1]

            return jax.jvp(slope, (x,), (b,))[1]

        directions = jnp.asarray(self._directions, x.dtype)
        own = jax.vmap(second_derivative)(*(directions[side] for side in self._pairs))
        _, multiply = jax.linearize(jax.grad(lambda x: total(chosen(x, False))), x)
        rest = products(multiply, jnp.asarray(self._probes, x.dtype))
        entries = jnp.zeros(self.pattern.nnz, x.dtype)
        entries = add_at(entries, self._targets, gather(own.ravel(), self._sources))
        return -add_at(entries, self._rest_targets, gather(rest.ravel(), self._rest_sources))


def _indicators(colours: np.ndarray) -> Bool[np.ndarray, "colours size"]:
    return colours == np.arange(colours.max() + 1)[:, None]
