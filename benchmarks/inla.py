"""Whole fits by `npo.inla`, against the time that sampling takes to an ESS of 400.

python benchmarks/inla.py new-york             # against CmdStan, with and without compilation
python benchmarks/inla.py epidemic             # against `npo.mcmc`
python benchmarks/inla.py lattice [SIDE ...]   # growth of time and memory
python benchmarks/inla.py chain PROGRAM SEED   # one of Stan's chains, which `new-york` then reuses

Stan's chains are timed by their CPU time, one at a time, and kept in the benchmarks' cache.
"""

import json
import multiprocessing
import os
import re
import resource
import sys
import tempfile
import time
from pathlib import Path

import harness
import numpy as np

HERE = Path(__file__).resolve().parent
ESS = 400
# Each program's seeds. A short warm-up is enough, and favours Stan.
CHAINS = {"new_york": (1, 2, 3), "new_york_soft": (1,)}
WARMUP, DRAWS = 300, 1000


def child_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def cached(name, measure):
    path = harness.CACHE / f"inla-{name}.json"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def chain(program, seed):
    def measure():
        model = harness.stan_model(HERE / "stan" / f"{program}.stan")
        data, start = harness.reference("nyc_bym2") / "data.json", child_seconds()
        sizes = {"chains": 1, "iter_warmup": WARMUP, "iter_sampling": DRAWS}
        fit = model.sample(data, seed=int(seed), show_progress=False, **sizes)
        seconds, text = child_seconds() - start, Path(fit.csv_files[0]).read_text()
        part, total = (float(re.search(rf"(\S+) seconds \({x}", text)[1]) for x in ("Samp", "Tot"))
        draws = [fit.stan_variable(name).tolist() for name in ("beta0", "sigma", "rho")]
        return {"seconds": seconds, "sampling": seconds * part / total, "draws": draws}

    return cached(f"{program}-{seed}", measure)


def stan_compile():
    with tempfile.TemporaryDirectory() as empty:
        start = child_seconds()
        harness.stan_model(HERE / "stan" / "new_york.stan", empty)
        return child_seconds() - start


def stan_seconds(program):
    """With a chain on each core, and no time lost between them."""
    import arviz as az

    runs = [chain(program, seed) for seed in CHAINS[program]]
    ess = min(az.ess(draws) for draws in np.swapaxes([run["draws"] for run in runs], 0, 1))
    warmup = np.mean([run["seconds"] - run["sampling"] for run in runs])
    return warmup + sum(run["sampling"] for run in runs) * ESS / ess / os.cpu_count(), ess


def our_fits(name, *args, repeats=3):
    """The first call, imports included; then the best later call, by the number of draws."""
    start = time.perf_counter()
    import inla_models

    import numpyro_ode as npo

    marginal, data = getattr(inla_models, name)(*args)
    fit = npo.inla(marginal, data, draws=ESS, progress=False)
    assert not fit.attrs["warnings"]
    times = {"first": time.perf_counter() - start, "memory": harness.peak_memory()}
    for draws in (0, ESS, 1000)[: 3 if repeats > 1 else 1]:
        runs = (
            harness.timed(npo.inla, marginal, data, draws=draws, progress=False)
            for _ in range(repeats)
        )
        fit, times[draws] = min(runs, key=lambda run: run[1])
        times["setup"] = fit.attrs["setup_seconds"]
    return times


def in_fresh_process(function, *args, **kwargs):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args, kwargs)


def print_ours(ours):
    header = ["First call", "No draws", f"{ESS} draws", "1000 draws", "Of which tracing"]
    harness.print_table(
        header, [[harness.seconds(ours[k]) for k in ("first", 0, ESS, 1000, "setup")]]
    )


def new_york():
    compiling, peers = cached("compile", stan_compile), {p: stan_seconds(p) for p in CHAINS}
    print_ours(ours := in_fresh_process(our_fits, "new_york"))
    rows = [
        [
            program,
            f"{ess:.0f}",
            harness.seconds(seconds),
            harness.ratio(seconds / ours[ESS], 100),
            harness.seconds(seconds + compiling),
            harness.ratio((seconds + compiling) / ours["first"], 5),
        ]
        for program, (seconds, ess) in peers.items()
    ]
    header = ["Stan program", "ESS reached", "To 400", "Our lead", "With compiling", "Our lead"]
    harness.print_table(header, rows)


def sampled_epidemic():
    import arviz as az
    import inla_models

    import numpyro_ode as npo

    marginal, data = inla_models.epidemic()
    npo.mcmc(marginal.model, data, chains=2, draws=10, warmup=20, progress=False)
    fit, seconds = harness.timed(npo.mcmc, marginal.model, data, chains=2, progress=False)
    ess = min(float(values.min()) for values in az.ess(fit, var_names=list(fit.log_prior)).values())
    return seconds + fit.attrs["sampling_seconds"] * (ESS / ess - 1), ess


def epidemic():
    print_ours(ours := in_fresh_process(our_fits, "epidemic"))
    seconds, ess = in_fresh_process(sampled_epidemic)
    row = [f"{ess:.0f}", harness.seconds(seconds), harness.ratio(seconds / ours[ESS], 3)]
    harness.print_table(["ESS reached by mcmc", "To 400", "Our lead"], [row])


def lattice(*sides):
    rows = []
    for side in map(int, sides or (30, 100)):
        ours = in_fresh_process(our_fits, "lattice", side, repeats=1)
        times = map(harness.seconds, (ours["first"], ours[0]))
        rows.append([f"{side} x {side}", *times, f"{ours['memory'] / 1e9:.2f} GB"])
    harness.print_table(["Lattice", f"First call, {ESS} draws", "Again, no draws", "Memory"], rows)


if __name__ == "__main__":
    commands = {f.__name__.replace("_", "-"): f for f in (new_york, epidemic, lattice, chain)}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    harness.print_machine("numpyro")
    commands[sys.argv[1]](*sys.argv[2:])
