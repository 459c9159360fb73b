"""Probes that need no random key."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import ArrayLike

from numpyro_ode.linalg.operator import Vector


def generic_vector(size: int, dtype: DTypeLike, seed: ArrayLike = 0) -> Vector:
    """A fixed vector with entries of order one and no symmetry, far cheaper than a random one."""
    bits = jnp.arange(1, size + 1, dtype=jnp.uint32) + jnp.uint32(seed) * np.uint32(0x9E3779B9)
    # The finaliser of Appleby's MurmurHash3.
    for multiplier, places in [(0x85EBCA6B, 16), (0xC2B2AE35, 13), (1, 16)]:
        bits = (bits ^ (bits >> places)) * np.uint32(multiplier)
    magnitude = 0.5 + (bits >> 8).astype(dtype) / 2**24
    return jnp.where(bits & 1, magnitude, -magnitude)
