"""Every call that users make, at a usual size and at ten times that, and where its time goes.

    python benchmarks/features.py [FEATURE[:SIZE] ...]

Each runs with its defaults in a fresh process. Programs compile side by side, and beside the
tracing, so the parts of a first call can add up to more than the whole.
"""

import importlib
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import harness


def solve(models, npo, subjects):
    import jax

    jax.config.update("jax_enable_x64", True)
    events = models.trial_data(subjects)["events"]

    def total(p):
        y0 = {"drug": 0.0, "marker": 1.0}
        return npo.ode.solve(models.turnover, y0, events, p).ys["marker"].sum()

    p = {"ke": jax.numpy.full(subjects, 0.08), "kout": 0.05, "ic50": 30.0}
    yield "`ode.solve`", lambda: total(p)
    yield "Its gradient under `jit`", partial(jax.jit(jax.grad(total)), p)


def under_numpyro(model, data):
    import jax
    from numpyro.infer import MCMC, NUTS, init_to_median

    jax.config.update("jax_enable_x64", True)
    kernel = NUTS(model, dense_mass=True, init_strategy=init_to_median)
    sampler = MCMC(kernel, num_warmup=500, num_samples=1000, progress_bar=False)

    def run():
        sampler.run(jax.random.key(0), **data)
        return sampler.get_samples()

    return run


def odeint(models, npo, rows):
    yield "`odeint` under `MCMC`", under_numpyro(models.virus, models.virus_data(rows))


def marginalize(models, npo, groups):
    marginal = npo.marginalize(models.clinics, "effect")
    yield "`marginalize` under `MCMC`", under_numpyro(marginal, models.clinics_data(groups))


def mcmc(models, npo, subjects):
    yield "`mcmc`", partial(npo.mcmc, models.trial, models.trial_data(subjects), progress=False)


def laplace(models, npo, subjects):
    marginal, data = npo.marginalize(models.trial, "eta"), models.trial_data(subjects)
    fit = yield "`laplace`, marginal", partial(npo.laplace, marginal, data, progress=False)
    grid = {"events": data["events"].at(range(0, 150, 3))}
    yield "`predict`", partial(npo.predict, marginal, grid, fit)
    yield "`check`", partial(npo.check, marginal, data, fit, progress=False)


def inla(models, npo, weeks):
    marginal = npo.marginalize(models.weekly, ["level", "trend", "season"])
    yield "`inla`", partial(npo.inla, marginal, models.weekly_data(weeks), progress=False)


def read_events(models, npo, subjects):
    with tempfile.TemporaryDirectory() as folder:
        models.trial_table(subjects).to_csv(path := Path(folder) / "trial.csv", index=False)
        yield "`read_events`", partial(npo.read_events, path)


# The usual size, and what it counts.
FEATURES = {
    solve: (30, "subjects"),
    odeint: (20, "rows"),
    marginalize: (30, "groups"),
    mcmc: (12, "subjects"),
    laplace: (12, "subjects"),
    inla: (260, "weeks"),
    read_events: (1000, "subjects"),
}


def measure(feature, size):
    """A row for each call that `feature` yields. It is sent the result of the one before."""
    warnings.simplefilter("ignore")
    began = time.perf_counter()
    import jax

    import numpyro_ode as npo

    harness.import_all()
    models = importlib.import_module("features_models")
    imports, rows, result = time.perf_counter() - began, [], None
    calls = feature(models, npo, size)
    while True:
        try:
            title, call = calls.send(result)
        except StopIteration:
            return rows
        with harness.stages() as stages:
            _, first = harness.timed(lambda call=call: jax.block_until_ready(call()))
        result, again = harness.timed(lambda call=call: jax.block_until_ready(call()))
        report = getattr(result, "attrs", {}).get("report_seconds")
        times = imports, stages["tracing"] + stages["lowering"], stages["compiling"], first, again
        memory = f"{harness.peak_memory() / 1e9:.1f} GB"
        cells = *map(harness.seconds, times), harness.seconds(report) if report else "", memory
        rows.append([title, f"{size:,} {FEATURES[feature][1]}", *cells])


if __name__ == "__main__":
    named, rows = {feature.__name__: feature for feature in FEATURES}, []
    harness.print_machine("numpyro")
    for name, _, size in (word.partition(":") for word in sys.argv[1:] or named):
        usual = FEATURES[named[name]][0]
        for count in [int(size)] if size else [usual, 10 * usual]:
            rows += harness.in_fresh_process(measure, named[name], count)
    header = ["Call", "Size", "Import", "Tracing", "Compiling", "First call", "Second call"]
    harness.print_table([*header, "Of which the report", "Memory"], rows)
