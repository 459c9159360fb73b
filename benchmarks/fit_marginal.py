"""`laplace` on a marginal population model, beside nlmixr2's FOCEi and TMB. Both need Rscript.

python benchmarks/fit_marginal.py nlmixr2 [SUBJECTS]  # estimates and standard errors, compiled
python benchmarks/fit_marginal.py tmb                 # theophylline from a fresh process
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
import jax.numpy as jnp
import marginalize_models as models
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import numpyro_ode as npo

HERE = Path(__file__).resolve().parent
START = [0.0, -3.0, -1.0, -1.0, -1.0, -1.0, 0.0]
# What the peers do: one search from given values, and no draws.
ALIKE = {"init": {"theta": START}, "starts": 1, "draws": 0}


def concentration(parameters, subject, time, dose):
    ka, clearance, volume = jnp.exp(parameters)[subject].T
    ke = clearance / volume
    return dose[subject] * ka / (volume * (ka - ke)) * (jnp.exp(-ke * time) - jnp.exp(-ka * time))


def closed_form(subject, time, dose, y):
    theta = models.flat("theta", 7)
    u = numpyro.sample("u", dist.Normal(0, jnp.exp(theta[3:6])).expand([len(dose), 3]))
    mean = concentration(theta[:3] + u, subject, time, dose)
    numpyro.sample("y", dist.Normal(mean, jnp.exp(theta[6])), obs=y)


def in_r(script, data):
    """The JSON on the last line that a script prints, and the time of its process."""
    table = pd.DataFrame(data | {"dose": data["dose"][data["subject"]]})
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(Path(folder) / "data.csv", index=False)
        options = {"cwd": folder, "stdout": subprocess.PIPE, "check": True}
        done, seconds = harness.timed(subprocess.run, ["Rscript", script, HERE], **options)
    return json.loads(done.stdout.splitlines()[-1]), seconds


def nlmixr2(subjects=120):
    """Subjects simulated at the study's times, doses and estimates."""
    case, rng = models.theophylline(int(subjects)), np.random.default_rng(0)
    data, theta = dict(case.data), np.array(case.theta)
    parameters = theta[:3] + np.exp(theta[3:6]) * rng.normal(size=(int(subjects), 3))
    mean = concentration(parameters, data["subject"], data["time"], data["dose"])
    data["y"] = np.asarray(mean, float) + np.exp(theta[6]) * rng.normal(size=mean.shape)
    peer, _ = in_r(HERE / "nlmixr2" / "population.R", data)

    def row(tool, seconds, estimate, errors, lead):
        figures = [f"{a:.3f} ({b:.3f})" for a, b in zip(estimate[:3], errors[:3], strict=True)]
        return [tool, harness.seconds(seconds), *figures, lead]

    rows = [row("nlmixr2, FOCEi", peer["seconds"], peer["estimate"], peer["se"], "")]
    for curvature in ("exact", "gauss-newton"):
        marginal = npo.marginalize(case.model, "u", curvature=curvature)
        runs = [
            harness.timed(npo.laplace, marginal, data, progress=False, **ALIKE) for _ in range(3)
        ]
        fit, seconds = runs[0][0], min(seconds for _, seconds in runs)
        results = fit.estimate.theta.to_numpy(), fit.standard_error.theta.to_numpy()
        lead = harness.ratio(peer["seconds"] / seconds, 3)
        rows.append(row(f"numpyro_ode, {curvature}", seconds, *results, lead))
    harness.print_table(["Tool", "Time", "log ka", "log CL", "log V", "Our lead"], rows)


def once(form, options):
    case = models.theophylline(12)
    marginal = npo.marginalize(case.model if form == "ODE" else closed_form, "u")
    fit = npo.laplace(marginal, case.data, progress=False, **json.loads(options))
    print(fit.attrs["log_density"])


def tmb():
    """TMB has no ODE solver of its own, so it gets the closed form."""
    peer, whole = in_r(HERE / "tmb" / "population.R", models.theophylline(12).data)
    rows = [["TMB", "closed form", "one start", harness.seconds(whole), f"{peer['value']:.4f}", ""]]
    for form, search, options in [
        ("closed form", "one start", ALIKE),
        ("ODE", "one start", ALIKE),
        ("ODE", "defaults, with 1,000 draws", {}),
    ]:
        command = [sys.executable, __file__, "once", form, json.dumps(options)]
        printed, seconds = harness.timed(subprocess.check_output, command)
        value = float(printed)
        figures = harness.seconds(seconds), f"{value:.4f}", harness.ratio(whole / seconds, 2)
        rows.append(["numpyro_ode", form, search, *figures])
    header = ["Tool", "Model", "Search", "Fresh process", "Log likelihood", "Our lead"]
    harness.print_table(header, rows)


if __name__ == "__main__":
    commands = {f.__name__: f for f in (nlmixr2, tmb, once)}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
