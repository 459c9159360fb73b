"""Whole fits by `npo.inla`, against what sampling takes to reach an ESS of 400.

python benchmarks/inla.py new-york             # against CmdStan, with and without compilation
python benchmarks/inla.py epidemic             # against `npo.mcmc`
python benchmarks/inla.py lattice [SIDE ...]   # growth of time and memory
python benchmarks/inla.py chain SEED           # one of Stan's chains, which `new-york` then reuses

Each time is given as CPU time, summed over threads, and as the time on the clock. Stan's chains
run one at a time and are kept in the benchmarks' cache; its clock time is that of a chain a core.
"""

import json
import os
import re
import resource
import sys
import tempfile
import time
from pathlib import Path

import harness
import numpy as np

PROGRAM = Path(__file__).resolve().parent / "stan" / "new_york.stan"
ESS = 400
# A short warm-up is enough, and favours Stan.
SEEDS, WARMUP, DRAWS = (1, 2, 3), 300, 1000


def clocks():
    return np.array([time.process_time(), time.perf_counter()])


def child_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def cached(name, measure):
    path = harness.CACHE / f"inla-{name}.json"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def chain(seed):
    def measure():
        model = harness.stan_model(PROGRAM)
        data, start = harness.reference("nyc_bym2") / "data.json", child_seconds()
        sizes = {"chains": 1, "iter_warmup": WARMUP, "iter_sampling": DRAWS}
        fit = model.sample(data, seed=int(seed), show_progress=False, **sizes)
        seconds, text = child_seconds() - start, Path(fit.csv_files[0]).read_text()[-200:]
        part, total = (float(re.search(rf"(\S+) seconds \({x}", text)[1]) for x in ("Samp", "Tot"))
        draws = [fit.stan_variable(name).tolist() for name in ("beta0", "sigma", "rho")]
        return {"seconds": seconds, "sampling": seconds * part / total, "draws": draws}

    return cached(f"new_york-{seed}", measure)


def stan_compile():
    with tempfile.TemporaryDirectory() as empty:
        start = child_seconds()
        harness.stan_model(PROGRAM, empty)
        return child_seconds() - start


def stan_times():
    import arviz as az

    runs, cores = [chain(seed) for seed in SEEDS], os.cpu_count()
    ess = min(az.ess(draws) for draws in np.swapaxes([run["draws"] for run in runs], 0, 1))
    warmup = np.mean([run["seconds"] - run["sampling"] for run in runs])
    seconds = cores * warmup + sum(run["sampling"] for run in runs) * ESS / ess
    print(f"Stan reached an ESS of {ess:.0f}. Its warm-up takes {warmup:.1f} s a chain.\n")
    return np.array([seconds, seconds / cores])


def our_fits(name, args=(), counts=(0, ESS, 1000), repeats=3):
    """The first call, imports included; then the best later call, by the number of draws."""
    start = clocks()
    import inla_models

    import numpyro_ode as npo

    marginal, data = getattr(inla_models, name)(*args)

    def fit(draws):
        start = clocks()
        assert not npo.inla(marginal, data, draws=draws, progress=False).attrs["warnings"]
        return clocks() - start

    fit(ESS)
    times = {"first": clocks() - start}
    times |= {draws: np.min([fit(draws) for _ in range(repeats)], axis=0) for draws in counts}
    return times, harness.peak_memory()


def print_times(ours, memory, peers=()):
    """`peers` holds a label, its times, the key of ours to compare, and the target."""
    rows = []
    for key, times in ours.items():
        label = f"inla, first call, {ESS} draws" if key == "first" else f"inla, {key} draws"
        rows.append([label, *map(harness.seconds, times), "", ""])
    for label, times, key, target in peers:
        leads = (harness.ratio(lead, target) for lead in times / ours[key])
        rows.append([label, *map(harness.seconds, times), *leads])
    harness.print_table(["Fit", "CPU", "Clock", "Our lead, CPU", "Our lead, clock"], rows)
    print(f"inla took at most {memory / 1e9:.2f} GB.\n")


def new_york():
    compiling, sampling = cached("compile", stan_compile), stan_times()
    peers = [
        ("Stan", sampling, ESS, 100),
        ("Stan, compiling too", sampling + compiling, "first", 5),
    ]
    print_times(*harness.in_fresh_process(our_fits, "new_york"), peers)


def sampled_epidemic():
    import arviz as az
    import inla_models

    import numpyro_ode as npo

    marginal, data = inla_models.epidemic()
    npo.mcmc(marginal.model, data, chains=2, draws=10, warmup=20, progress=False)
    start = clocks()
    fit = npo.mcmc(marginal.model, data, chains=2, progress=False)
    times = clocks() - start
    ess = min(float(values.min()) for values in az.ess(fit, var_names=list(fit.log_prior)).values())
    print(f"mcmc reached an ESS of {ess:.0f}.\n", flush=True)
    return times * (1 + fit.attrs["sampling_seconds"] / times[1] * (ESS / ess - 1))


def epidemic():
    peers = [("mcmc", harness.in_fresh_process(sampled_epidemic), ESS, 3)]
    print_times(*harness.in_fresh_process(our_fits, "epidemic", (), (ESS, 1000), 2), peers)


def lattice(*sides):
    for side in map(int, sides or (30, 100)):
        print(f"{side} x {side}\n")
        print_times(*harness.in_fresh_process(our_fits, "lattice", (side,), (0, ESS), 1))


if __name__ == "__main__":
    commands = {f.__name__.replace("_", "-"): f for f in (new_york, epidemic, lattice, chain)}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    harness.print_machine("numpyro")
    commands[sys.argv[1]](*sys.argv[2:])
