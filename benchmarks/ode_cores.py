"""A 1,200-subject gradient on two CPU devices, against one.

uv run benchmarks/ode_cores.py
"""

import harness
import jax
import ode_problems as problems

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 2)
    problem = problems.population(1200)
    one = harness.best_time(jax.jit(jax.value_and_grad(problem.ours)), problem.theta, repeats=20)
    with jax.set_mesh(jax.make_mesh((2,), ("subjects",))):
        two = harness.best_time(
            jax.jit(jax.value_and_grad(problem.ours)), problem.theta, repeats=20
        )
    row = [harness.seconds(one), harness.seconds(two), harness.ratio(one / two, 1.7)]
    harness.print_table(["One device", "Two", "Gain"], [row])
