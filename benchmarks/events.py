"""Event tables: reading beside pandas, and a multiple-dose fit beside nlmixr2's FOCEi.

python benchmarks/events.py read [ROWS]
python benchmarks/events.py fit [SUBJECTS]  # needs Rscript with nlmixr2
"""

import json
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import harness
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import numpyro_ode as npo

DOSES, INTERVAL = 28, 12
LAST = INTERVAL * (DOSES - 1)
TIMES = np.array([0.5, 1, 2, 4, 8, 11.9, 83.9, 167.9, LAST + 1, LAST + 3, LAST + 8, LAST + 24])
# The logarithms of ka, CL and V, of their sds between subjects, and of the proportional error.
TRUTH = np.log([1.2, 4, 40, 0.4, 0.3, 0.2, 0.15])
START = np.log([1, 3, 30, 0.3, 0.3, 0.3, 0.3])


def study(subjects):
    """A row for each dose and for each observation, simulated from the closed form."""
    rng, given = np.random.default_rng(0), INTERVAL * np.arange(DOSES)
    logs = TRUTH[:3] + np.exp(TRUTH[3:6]) * rng.normal(size=(subjects, 3))
    ka, clearance, volume = np.exp(logs).T[..., None, None]
    ke, since = clearance / volume, np.maximum(TIMES[:, None] - given, 0)
    mean = (100 * ka / (volume * (ka - ke)) * (np.exp(-ke * since) - np.exp(-ka * since))).sum(-1)
    dv = mean * (1 + np.exp(TRUTH[6]) * rng.normal(size=mean.shape))
    is_dose = np.tile(np.arange(DOSES + len(TIMES)) < DOSES, subjects)
    table = {
        "ID": np.repeat(np.arange(subjects) + 1, DOSES + len(TIMES)),
        "TIME": np.tile(np.concatenate([given, TIMES]), subjects),
        "AMT": 100 * is_dose,
        "EVID": 1 * is_dose,
        "CMT": 2 - is_dose,
        "DV": np.hstack([np.full((subjects, DOSES), np.nan), dv.round(4)]).ravel(),
    }
    return pd.DataFrame(table).sort_values(["ID", "TIME"])


def rhs(t, y, rates):
    return jnp.stack([-rates[0] * y[0], rates[0] * y[0] - rates[1] * y[1]])


def model(events):
    theta = numpyro.sample("theta", dist.ImproperUniform(dist.constraints.real, (), (7,)))
    eta = numpyro.sample("eta", dist.Normal(0, jnp.exp(theta[3:6])).expand([events.n_subjects, 3]))
    ka, clearance, volume = jnp.exp(theta[:3] + eta).T
    y0 = jnp.zeros((events.n_subjects, 2))
    amounts = npo.odeint("amounts", rhs, y0, events, (ka, clearance / volume))
    mean = amounts[:, 1] / volume[events.subject]
    numpyro.sample("dv", dist.Normal(mean, jnp.exp(theta[6]) * mean), obs=events.dv)


def cpu_time(function, path):
    """The least of three runs. Reading uses one core."""
    return min(timeit.repeat(lambda: function(path), timer=time.process_time, repeat=3, number=1))


def read(rows=1_000_000):
    """Preparing includes laying the doses out for the solver, as a solve does when traced."""
    jax.config.update("jax_enable_x64", True)
    subjects, rng = int(rows) // (DOSES + len(TIMES)), np.random.default_rng(0)
    plain = study(subjects)
    wide = plain.assign(
        ID="S-" + plain["ID"].astype(str),
        MDV=plain["EVID"],
        WT=rng.normal(70, 10, subjects).round(1)[plain["ID"] - 1],
        SEX=rng.choice(["female", "male"], subjects)[plain["ID"] - 1],
        CRCL=rng.normal(90, 20, len(plain)).round(1),
    )

    def prepare(path):
        events, y0 = npo.read_events(path), np.zeros((subjects, 2))
        jax.eval_shape(lambda k: npo.ode.solve(rhs, y0, events, (k, k)).ys, 1.0)

    lines = []
    with tempfile.TemporaryDirectory() as folder:
        for name, table, style in [
            ("6 numeric columns", plain, {}),
            ("text IDs, 3 covariates", wide, {}),
            ("the same, with decimal commas", wide, {"sep": ";", "decimal": ","}),
        ]:
            table.to_csv(path := Path(folder) / "study.csv", index=False, na_rep=".", **style)
            calls = (
                lambda p, s=style: pd.read_csv(p, na_values=".", **s),
                npo.read_events,
                prepare,
            )
            times = [cpu_time(call, path) for call in calls]
            over = times[2] / times[0]
            verdict = f"{over:.1f}x ({'meets' if over <= 3 else 'MISSES'} 3x)"
            lines.append([name, *map(harness.seconds, times), verdict])
    harness.print_table(["Table", "pandas", "Read", "Read and prepared", "Over pandas"], lines)


def fit(subjects=100):
    """Both make one search from the same values, and give standard errors. Neither compiles."""
    with tempfile.TemporaryDirectory() as folder:
        study(int(subjects)).to_csv(path := Path(folder) / "study.csv", index=False)
        script = Path(__file__).resolve().parent / "nlmixr2" / "doses.R"
        printed = subprocess.check_output(["Rscript", script], cwd=folder)
        peer, data = json.loads(printed.splitlines()[-1]), {"events": npo.read_events(path)}

    def line(tool, wall, cpu, estimate, errors):
        leads = harness.ratio(peer["seconds"] / wall, 3), harness.ratio(peer["cpu"] / cpu, 3)
        figures = [f"{a:.3f} ({b:.3f})" for a, b in zip(estimate[:3], errors[:3], strict=True)]
        times = harness.seconds(wall), harness.seconds(cpu)
        return [tool, *times, *figures, *(leads if "numpyro" in tool else ("", ""))]

    lines = [line("nlmixr2, FOCEi", peer["seconds"], peer["cpu"], peer["estimate"], peer["se"])]
    marginal = npo.marginalize(model, "eta")
    options = {"init": {"theta": START}, "starts": 1, "draws": 0, "progress": False}
    for tool in ("numpyro_ode, with compilation", "numpyro_ode"):
        start = time.process_time()
        result, wall = harness.timed(npo.laplace, marginal, data, **options)
        found = result.estimate.theta.to_numpy(), result.standard_error.theta.to_numpy()
        lines.append(line(tool, wall, time.process_time() - start, *found))
    lines[1][-2:] = "", ""
    header = ["Tool", "Time", "CPU time", "log ka", "log CL", "log V", "Our lead", "In CPU time"]
    harness.print_table(header, lines)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in ("read", "fit"):
        sys.exit(__doc__)
    harness.print_machine("pandas")
    {"read": read, "fit": fit}[sys.argv[1]](*sys.argv[2:])
