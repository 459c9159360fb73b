"""Whole fits by `npo.mcmc`, beside Stan and beside NumPyro with diffrax, on the same cores.

python benchmarks/fit.py rate [MODEL ...]   # ESS a second, compilation apart
python benchmarks/fit.py wait [MODEL ...]   # a fresh process to an ESS of 400
python benchmarks/fit.py memory             # the example's peak memory
python benchmarks/fit.py bar                # what the progress bar costs
python benchmarks/fit.py cores [MODEL ...]  # four chains on two cores against one (Linux)
python benchmarks/fit.py cache [MODEL ...]  # these and the README's example, with JAX's cache
"""

import contextlib
import io
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import arviz as az
import harness
import numpy as np
from fit_models import PROBLEMS, with_odeint

import numpyro_ode as npo

HERE = Path(__file__).parent
SEEDS = {"lynx_hare": (1, 2), "theophylline": (1,)}
TARGETS = {"lynx_hare": 5, "theophylline": 10}


def least_ess(draws):
    """The least bulk ESS in an array with axes (chain, draw, unknown)."""
    return float(az.ess(draws, chain_axis=0, draw_axis=1).min())


def our_fit(name, seed, **options):
    """The whole call is timed: tracing, searches, warm-up, sampling, checks and the DataTree."""
    problem = PROBLEMS[name]
    data = problem.load()[0] | {"solve": with_odeint}
    options = {"progress": False} | options
    fit, seconds = harness.timed(npo.mcmc, problem.model, data, seed=seed, **options)
    sites = [fit.posterior[site].to_numpy() for site in fit.log_prior]
    return least_ess(np.dstack([a.reshape(*a.shape[:2], -1) for a in sites])), seconds


def stan_fit(program, name, seed, metric, **options):
    """The ESS, the time of Stan's processes, and the share of it spent sampling."""
    # From Stan's own random starts, chains often end in the poor mode of the lynx-hare model.
    options |= {"inits": PROBLEMS[name].start, "metric": metric, "show_progress": False}
    options |= {"parallel_chains": min(4, os.cpu_count())}
    fit, seconds = harness.timed(program.sample, PROBLEMS[name].load()[1], seed=seed, **options)
    draws = fit.draws().swapaxes(0, 1)[..., [not c.endswith("__") for c in fit.column_names]]
    text = Path(fit.csv_files[0]).read_text()[-400:]
    sampling, total = (float(re.search(rf"(\S+) seconds \({x}", text)[1]) for x in ("Samp", "Tot"))
    return least_ess(draws), seconds, sampling / total


def child(*arguments, cores=None, **environment):
    """Run `fit_once.py` in a fresh process, and return its report."""
    command = [sys.executable, HERE / "fit_once.py", *map(str, arguments)]
    command = ["taskset", "-c", cores, *command] if cores else command
    options = {"env": os.environ | environment, "stdout": subprocess.PIPE, "check": True}
    return json.loads(subprocess.run(command, **options).stdout)


def rate(names):
    rows = []
    for name in names:
        our_fit(name, 0)
        runs = {"numpyro_ode": [our_fit(name, seed) for seed in (1, 2, 3)]}
        program = harness.stan_model(HERE / "stan" / f"{name}_fit.stan")
        for metric in ("dense_e", "diag_e"):
            runs[f"Stan, {metric}"] = [stan_fit(program, name, s, metric)[:2] for s in SEEDS[name]]
        rates = {tool: np.median([e / s for e, s in pairs]) for tool, pairs in runs.items()}
        ours = rates.pop("numpyro_ode")
        for tool, pairs in runs.items():
            ess, seconds = np.median(pairs, axis=0)
            target = TARGETS[name] if rates.get(tool) == max(rates.values()) else None
            lead = harness.ratio(ours / rates[tool], target) if tool in rates else ""
            speed = f"{rates.get(tool, ours):.0f}"
            rows.append([name, tool, f"{ess:.0f}", harness.seconds(seconds), speed, lead])
    harness.print_table(["Model", "Tool", "Least ESS", "Time", "ESS a second", "Our lead"], rows)


def wait(names):
    """The peers get a short warm-up, and their sampling time is scaled to an ESS of just 400."""
    rows = []
    for name in names:
        report = child("mcmc", name, 200)
        ours = report["whole"]
        rows.append([name, "numpyro_ode", f"{report['ess']:.0f}", harness.seconds(ours), ""])
        report = child("numpyro", name, 400)
        peers = {"NumPyro with diffrax": (report["ess"], report["whole"], report["sampling"])}
        with tempfile.TemporaryDirectory() as empty:
            source = HERE / "stan" / f"{name}_fit.stan"
            program, compiling = harness.timed(harness.stan_model, source, empty)
            sizes = {"chains": 2, "iter_warmup": 300, "iter_sampling": 400}
            ess, seconds, share = stan_fit(program, name, 1, PROBLEMS[name].metric, **sizes)
        peers["Stan"] = (ess, compiling + seconds, share * seconds)
        for tool, (ess, seconds, sampling) in peers.items():
            scaled = seconds + sampling * (400 / ess - 1)
            rows.append([name, tool, 400, harness.seconds(scaled), harness.ratio(scaled / ours, 2)])
    harness.print_table(["Model", "Tool", "Least ESS", "Fresh process", "Our lead"], rows)


def memory(_):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, HERE.resolve().parent / "examples" / "theophylline.py"]
        _, seconds = harness.timed(subprocess.run, command, cwd=folder, check=True)
    peak = harness.peak_memory(resource.RUSAGE_CHILDREN)
    print(f"\nThe example took {seconds:.0f} s and at most {peak / 1e9:.2f} GB (target: 1.5 GB).")


def bar(_):
    our_fit("lynx_hare", 0)
    with contextlib.redirect_stderr(io.StringIO()):
        times = [[our_fit("lynx_hare", 1, progress=p)[1] for p in (False, True)] for _ in range(9)]
    without, shown = np.median(times, axis=0)
    print(f"{without:.3f} s without the bar, {shown:.3f} s with it: {shown / without - 1:+.1%}.")


def cores(names):
    rows = []
    for name in names:
        one, two = (child("mcmc", name, 1000, "again", cores=c)["again"] for c in ("0", "0,1"))
        rows.append([name, *map(harness.seconds, (one, two)), harness.ratio(one / two, 1.7)])
    harness.print_table(["Model", "One core", "Two cores", "Gain"], rows)


def cache(names):
    rows = []
    for name in ["readme", *names]:
        with tempfile.TemporaryDirectory() as folder:
            settings = {
                "JAX_COMPILATION_CACHE_DIR": folder,
                "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            }
            cold, warm = (child("mcmc", name, 1000, **settings) for _ in range(2))
        gain = harness.ratio(cold["call"] / warm["call"], 3 if name == "readme" else None)
        rows.append(
            [name, *map(harness.seconds, (cold["call"], warm["call"])), gain, warm["misses"]]
        )
    harness.print_table(["Model", "Cold", "Warm", "Gain", "Misses"], rows)


if __name__ == "__main__":
    commands = {f.__name__: f for f in (rate, wait, memory, bar, cores, cache)}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    harness.print_machine("numpyro", "blackjax", "diffrax")
    commands[sys.argv[1]](sys.argv[2:] or list(PROBLEMS))
