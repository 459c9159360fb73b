"""One value and gradient on a mesh of two CPU devices, against no mesh.

uv run benchmarks/cores.py
"""

import harness
import jax
import marginalize_models as models
import numpy as np
import ode_problems as problems
from numpyro.infer.util import log_density

import numpyro_ode as npo


def marginal(case):
    prepared = npo.marginalize(case.model, case.sites).prepared(**case.data)
    return lambda x: log_density(prepared, (), case.data, {"theta": x})[0], np.array(case.theta)


def row(title, target, function, theta):
    one = harness.best_time(jax.jit(jax.value_and_grad(function)), theta, repeats=10)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices(), ("subjects",))):
        two = harness.best_time(jax.jit(jax.value_and_grad(function)), theta, repeats=10)
    return [title, harness.seconds(one), harness.seconds(two), harness.ratio(one / two, target)]


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 2)
    problem = problems.population(1200)
    rows = [
        row("1,200 subjects", 1.7, problem.ours, problem.theta),
        row("50,000 blocks, marginalised", None, *marginal(models.slopes(100_000))),
    ]
    harness.print_table(["Problem", "No mesh", "Two devices", "Gain"], rows)
