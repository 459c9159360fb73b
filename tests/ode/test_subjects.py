"""The same density and gradient, however the subjects are shared out."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density

import numpyro_ode as npo
from numpyro_ode.ode import subjects


def densities(count, mode):
    """The value and gradient of a ragged, dosed population: solved, and in closed form."""
    generator = np.random.default_rng(0)
    subject, ts = generator.integers(0, count, 3 * count), generator.uniform(0, 3, 3 * count)

    def model(amounts):
        k = numpyro.sample("k", dist.LogNormal().expand([count]))
        numpyro.sample("seen", dist.Normal(amounts(k)), obs=ts)

    def solved(k):
        options = {"doses": npo.Doses(1.0, 2.0), "method": "tsit5", "sensitivity": mode}
        return npo.odeint("y", lambda t, y, k: -k * y, 1.0, ts, k, subject=subject, **options)

    def exact(k):
        return jnp.exp(-k[subject] * ts) * (1 + 2 * jnp.exp(k[subject]) * (ts > 1))

    def both(amounts):
        fn = jax.value_and_grad(lambda k: log_density(model, (amounts,), {}, {"k": k})[0])
        return np.append(*jax.jit(fn)(np.linspace(0.5, 2, count))).tolist()

    return both(solved), both(exact)


@pytest.mark.parametrize("mode", ["forward", "adjoint"])
def test_subjects_run_as_a_batch_on_an_accelerator(monkeypatch, mode):
    monkeypatch.setattr(subjects, "in_lockstep", lambda: True)
    assert_allclose(*densities(5, mode), rtol=1e-4)


def test_two_processes_share_the_subjects(two_processes):
    for shared, results in two_processes(__file__):
        assert shared
        for solved, exact in results:
            assert_allclose(solved, exact, rtol=1e-4)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    address = sys.argv[1]
    jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)
    with jax.set_mesh(jax.make_mesh((2,), ("subjects",))):
        program = jax.make_jaxpr(
            lambda k: npo.ode.solve(lambda t, y, k: k, 0.0, [1.0], k, subject=[0]).ys
        )
        shared = "psum" in str(program(np.ones(2)))
        print(json.dumps([shared, [densities(5, mode) for mode in ("forward", "adjoint")]]))
