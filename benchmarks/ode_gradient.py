"""The time for one value and gradient through an ODE solve, beside CmdStan and diffrax.

    uv run --group benchmarks benchmarks/ode_gradient.py [problem ...]

Each tool gets the loosest tolerance at which its gradient is within 1e-5 of the truth, relative to
the largest entry. The peers also get their best of three ratios of `atol` to `rtol`.
"""

import functools
import re
import sys
from pathlib import Path

import diffrax
import harness
import jax
import numpy as np
import ode_problems as problems
from harness import ratio, seconds

jax.config.update("jax_enable_x64", True)

ACCURACY = 1e-5
LADDER = 10 ** -np.arange(3, 11.1, 0.5)
ATOL_RATIOS = (1, 1e-3, 1e-6)
# The problem, the target against Stan, and diffrax's solver with the target against that.
CASES = {
    "lynx_hare": (problems.lynx_hare, 4, diffrax.Tsit5(), 1.4),
    "12": (lambda: problems.population(12), 3, diffrax.Tsit5(), None),
    "120": (lambda: problems.population(120), 3, diffrax.Tsit5(), None),
    "1200": (lambda: problems.population(1200), None, None, None),
    "one_comp_mm": (problems.one_comp_mm, 5, None, None),
    "robertson": (problems.robertson, 5, None, None),
    "hires": (problems.hires, 5, diffrax.Kvaerno5(), 30),
    "diffusion": (problems.diffusion, 2, None, None),
}


def loosest(gradient, truth):
    """The loosest tolerance that is accurate enough, and not by luck: so is the next."""
    previous = None
    for rtol in LADDER:
        try:
            error = abs(gradient(rtol) - truth).max() / abs(truth).max()
        except RuntimeError:  # A peer's solver gave up.
            error = np.inf
        if error <= ACCURACY and previous:
            return previous
        previous = rtol if error <= ACCURACY else None
    return None


def jax_timer(loss, theta):
    """Compile now, and time later: inside a compiled loop, as under a sampler."""

    @jax.jit
    def repeat(theta, count):
        def once(_, theta):
            value, gradient = jax.value_and_grad(loss)(theta)
            return theta + 1e-300 * (value + gradient)

        return jax.lax.fori_loop(0, count, once, theta)

    def time():
        count = int(np.clip(0.02 / harness.best_time(repeat, theta, 1, repeats=1), 1, 1000))
        return harness.best_time(repeat, theta, count, repeats=25) / count

    repeat(theta, 1)
    return time


def stan_gradient(model, problem, share, rtol):
    data = problem.stan_data(rtol, share * rtol)
    row = model.log_prob({"theta": problem.theta}, data, sig_figs=18).iloc[0]
    # The values come subject by subject, whatever order the columns' names are in.
    return row.filter(like="g_theta").to_numpy().reshape(problem.theta.shape)


def stan_time(model, problem, share, rtol):
    """From the sampler's own clock, with steps too short to leave the point."""

    def run(draws, depth):
        fit = model.sample(
            problem.stan_data(rtol, share * rtol),
            **{"chains": 1, "iter_warmup": 0, "iter_sampling": draws, "adapt_engaged": False},
            **{"inits": {"theta": problem.theta}, "step_size": 1e-12, "max_treedepth": depth},
            show_progress=False,
        )
        gradients = fit.method_variables()["n_leapfrog__"].sum() + draws
        elapsed = re.search(r"(\S+) seconds \(Sampling\)", Path(fit.csv_files[0]).read_text())
        return max(float(elapsed[1]), 1e-3) / gradients

    rough = run(1, 2)
    depth = 5 if rough < 5e-3 else 2
    return min(run(int(np.ceil(0.2 / rough / 2**depth)), depth) for _ in range(3))


def peer_timers(gradient, timer, truth):
    settings = [
        (share, loosest(functools.partial(gradient, share), truth)) for share in ATOL_RATIOS
    ]
    return [timer(share, rtol) for share, rtol in settings if rtol]


def prepare(model, problem, stan_target, solver, diffrax_target):
    """Find each tool's tolerance, and return the function that times them all."""
    theta, steps = problem.theta, {"max_steps": 100_000}
    # The truth is ours at a tight tolerance. That Stan's gradient reaches it is the check of it.
    truth = np.asarray(jax.grad(problem.ours)(theta, rtol=1e-11, **steps))
    rtol = loosest(lambda rtol: jax.grad(problem.ours)(theta, rtol=rtol, **steps), truth)
    matched, default = (
        jax_timer(functools.partial(problem.ours, rtol=r), theta) for r in (rtol, None)
    )
    stan = peer_timers(
        functools.partial(stan_gradient, model, problem),
        lambda *setting: functools.partial(stan_time, model, problem, *setting),
        truth,
    )

    def loss(share, rtol, theta):
        return problem.diffrax(theta, solver, rtol, share * rtol)

    gradient = jax.jit(jax.grad(loss, 2))
    diffrax = solver and peer_timers(
        lambda share, rtol: gradient(float(share), rtol, theta),
        lambda *setting: jax_timer(functools.partial(loss, *setting), theta),
        truth,
    )

    def row():
        ours = matched()
        cells = [problem.name, seconds(ours), f"{rtol:.0e}", seconds(default())]
        for timers, target in ((stan, stan_target), (diffrax, diffrax_target)):
            best = min((time() for time in timers or ()), default=None)
            cells += [seconds(best), ratio(best / ours, target)] if best else ["", ""]
        return cells

    return row


def prepare_table(names):
    model = harness.stan_model(Path(__file__).parent / "stan" / "ode_gradient.stan")
    header = ["Problem", "Ours", "at rtol", "With defaults", "Stan", "Ratio", "diffrax", "Ratio"]
    return header, [prepare(model, CASES[name][0](), *CASES[name][1:]) for name in names]


def print_table(header, rows):
    harness.print_table(header, [row() for row in rows])


if __name__ == "__main__":
    harness.print_machine("diffrax", "cmdstanpy")
    print_table(*prepare_table(sys.argv[1:] or CASES))
