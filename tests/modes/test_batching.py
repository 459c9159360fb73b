import jax
import jax.numpy as jnp
import numpy as np

from numpyro_ode import modes


def test_a_batch_that_ends_in_a_part_chunk_keeps_its_order_failures_and_derivatives():
    def mode(a, b):
        return modes.minimise(lambda z, _: a * z**2 / 2 - b * z, 0.0).value

    a = np.linspace(1, 9, 301)
    a[[0, 299]] = -1
    found = jax.jit(jax.vmap(jax.value_and_grad(mode), (0, None)))(a, jnp.array(3.0))
    np.testing.assert_allclose(found, np.where(a > 0, [3 / a, -3 / a**2], np.nan))
