"""`marginalize`: one value and gradient against TMB, and growth with the number of latents.

    python benchmarks/marginalize.py tmb [CASE ...]      # needs Rscript, with TMB and jsonlite
    python benchmarks/marginalize.py scaling [CASE ...]

Each case runs in a fresh process, so that its first call and its memory are its own.
"""

import hashlib
import json
import shutil
import subprocess
import sys
import timeit
from functools import partial
from pathlib import Path

import harness
import jax
import marginalize_models as models
import numpy as np
from numpyro.infer.util import log_density

import numpyro_ode as npo
from numpyro_ode.sites.marginalize import conditional_of

jax.config.update("jax_enable_x64", True)

# The case, TMB's name for its model, the target, and the number of points.
AGAINST_TMB = {
    "cbpp": (models.cbpp, "cbpp", 10, 200),
    "volatility": (models.volatility, "volatility", 10, 50),
    "crossed": (models.crossed, "crossed", 2, 5),
    "new-york": (models.new_york, "bym2", 4, 10),
    "lattice-100": (partial(models.lattice, 100), "field", 2, 10),
    "lattice-300": (partial(models.lattice, 300), "field", 1, 2),
}
SCALING = {
    "banded": (models.volatility, [10_000, 100_000]),
    "blocks": (models.slopes, [10_000, 100_000]),
    "ode": (models.theophylline, [120, 1200]),
}


def points_of(case, count):
    """`theta`, then points scattered about it as a sampler's would be."""
    noise = np.random.default_rng(0).normal(size=(count, len(case.theta)))
    return np.vstack([case.theta, case.theta + case.spread * noise])


def measure(make, count, repeats):
    """A cold search starts from the prior's centre, and a warm one from the mode at `theta`."""
    case = make()
    points = jax.device_put(list(points_of(case, count)))
    marginal = npo.marginalize(case.model, case.sites)
    prepared, detection = harness.timed(marginal.prepared, **case.data)

    @jax.jit
    @partial(jax.value_and_grad, has_aux=True)
    def evaluate(theta, start):
        value, trace = log_density(prepared.starting_at(start), (), case.data, {"theta": theta})
        return value, conditional_of(trace).mode

    def sweep(start):
        for point in points[1:]:
            evaluate(point, start)[1].block_until_ready()

    cold = jax.device_put(np.full(case.latents, np.nan))
    ((value, mode), gradient), first = harness.timed(
        lambda: jax.block_until_ready(evaluate(points[0], cold))
    )
    return {
        "value": float(value),
        "gradient": np.asarray(gradient),
        "detection": detection,
        "setup": detection + first,
        "cold": min(timeit.repeat(partial(sweep, cold), number=1, repeat=repeats)) / count,
        "warm": min(timeit.repeat(partial(sweep, mode), number=1, repeat=repeats)) / count,
        "memory": harness.peak_memory(),
    }


def tmb(case, model, count, repeats):
    source = Path(__file__).parent / "tmb" / "marginalize.cpp"
    folder = harness.CACHE / hashlib.sha256(source.read_bytes()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, folder)
    job = {"data": {"model": model, **case.data}, "points": points_of(case, count)}
    job |= {"latents": case.latents, "repeats": repeats}
    (folder / "job.json").write_text(json.dumps(job, default=np.ndarray.tolist))
    command = ["Rscript", source.with_suffix(".R"), folder, "job.json"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def against_tmb(names):
    rows = []
    for name in names or AGAINST_TMB:
        make, model, target, count = AGAINST_TMB[name]
        repeats = 5 if count > 2 else 1
        theirs = tmb(make(), model, count, repeats)
        ours = harness.in_fresh_process(measure, make, count, repeats)
        np.testing.assert_allclose(ours["value"], theirs["value"], rtol=1e-6)
        np.testing.assert_allclose(ours["gradient"], theirs["gradient"], rtol=1e-4, atol=1e-4)
        row = [name, harness.seconds(theirs["seconds"])]
        for start in ("warm", "cold"):
            ratio = harness.ratio(theirs["seconds"] / ours[start], target)
            row.append(f"{harness.seconds(ours[start])}, {ratio}")
        setups = map(harness.seconds, (theirs["setup"], ours["setup"]))
        rows.append([*row, *setups, f"{ours['memory'] / 1e9:.2f} GB"])
    header = ["Case", "TMB", "Warm", "Cold", "TMB's first", "Our first", "Our memory"]
    harness.print_table(header, rows)


def scaling(names):
    rows = []
    for name in names or SCALING:
        make, sizes = SCALING[name]
        for size in sizes:
            ours = harness.in_fresh_process(measure, partial(make, size), 2, 1)
            times = map(harness.seconds, (ours["cold"], ours["detection"], ours["setup"]))
            rows.append([name, f"{size:,}", *times, f"{ours['memory'] / 1e9:.2f} GB"])
    header = ["Case", "Size", "Cold", "Detection", "First call", "Memory"]
    harness.print_table(header, rows)


if __name__ == "__main__":
    harness.print_machine("numpyro")
    {"tmb": against_tmb, "scaling": scaling}[sys.argv[1]](sys.argv[2:])
