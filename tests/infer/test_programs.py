"""A later process finds every program in JAX's compilation cache."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import numpyro_ode as npo


def model(y):
    typical = numpyro.sample("typical", dist.Normal(-1, 0.5))
    u = numpyro.sample("u", dist.Normal(typical, 0.3).expand([2]))
    options = {"subject": [0, 1], "method": "tsit5"}
    x = npo.odeint("x", lambda t, x, u: -jnp.exp(u) * x, 1.0, [1.0, 2.0], u, **options)
    numpyro.sample("y", dist.Normal(x, 0.1), obs=y)


@pytest.mark.slow
def test_a_later_process_with_new_float_data_compiles_nothing(tmp_path):
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    cold, warm = (
        json.loads(subprocess.check_output([sys.executable, __file__, y], env=environment))
        for y in ("0.5", "0.6")
    )
    assert cold["cache_misses"] > 10
    assert warm["cache_misses"] == 0


if __name__ == "__main__":
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
    data, marginal = {"y": np.full(2, float(sys.argv[1]))}, npo.marginalize(model, "u")
    options = {"draws": 100, "progress": False}
    npo.predict(model, data, npo.mcmc(model, data, **options))
    npo.check(marginal, data, npo.laplace(marginal, data, **options), progress=False)
    npo.inla(marginal, data, **options)
    print(json.dumps({"cache_misses": events.count("cache_misses")}))
