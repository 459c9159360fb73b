import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_ode import Status, linalg, modes


def test_groups_converge_and_fail_independently():
    def search(a):
        def evaluate(z):
            return a * z**2 / 2 - z, a * z - 1, linalg.from_diagonal(a)

        found = modes.newton(evaluate, jnp.zeros(4), replay=1)
        return jnp.sum(jnp.where(found.status == Status.OK, found.x, 0)), found

    slopes, found = jax.jit(jax.grad(search, has_aux=True))(jnp.array([2.0, 0.0, 4.0, jnp.nan]))
    assert list(found.status == Status.OK) == [True, False, True, False]
    assert found.status[3] == Status.NOT_FINITE
    np.testing.assert_allclose(found.x[::2], [0.5, 0.25])
    np.testing.assert_allclose(found.cholesky.logdets()[::2], np.log([2, 4]))
    np.testing.assert_allclose(slopes[:3], [-1 / 4, 0, -1 / 16])


def test_chord_steps_save_evaluations():
    counts = np.array([3.0, 8.0, 20.0])

    def gradient(z):
        return jnp.exp(z) - counts

    def evaluate(z):
        return jnp.sum(jnp.exp(z) - counts * z), gradient(z), linalg.from_diagonal(jnp.exp(z))

    plain, chord = (
        modes.newton(evaluate, np.log(counts) + 0.05, gradient=given) for given in (None, gradient)
    )
    np.testing.assert_allclose(chord.x, np.log(counts), atol=1e-8)
    assert chord.evaluations == 2 < plain.evaluations


def test_values_must_match_the_groups():
    with pytest.raises(ValueError, match="each of the 3 groups"):
        modes.newton(lambda z: (z[:2], z, linalg.from_diagonal(z)), jnp.ones(3))
