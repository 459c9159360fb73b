"""Theophylline in 12 subjects: a hierarchical ODE model, fitted exactly and by marginalising.

The data are R's `datasets::Theoph`, from a study by Robert Upton that Boeckmann, Sheiner and Beal
(1994) report. Each subject took one oral dose (mg/kg), and gave 11 serum concentrations (mg/L).
"""

from pathlib import Path

import arviz as az
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import Predictive

import numpyro_ode as npo

PARAMETERS = ["ka", "CL", "V"]  # Absorption (1/h), clearance (L/h/kg) and volume (L/kg).


def rhs(t, amounts, rates):
    gut, body = amounts
    ka, ke = rates
    return jnp.stack([-ka * gut, ka * gut - ke * body])


def model(time, subject, dose, conc=None):
    with numpyro.plate("parameter", 3):
        typical = numpyro.sample("typical", dist.LogNormal(np.log([1.0, 0.05, 0.5]), 1.0))
        omega = numpyro.sample("omega", dist.LogNormal(np.log(0.3), 1.0))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2.0))
    with numpyro.plate("subject", len(dose)):
        eta = numpyro.sample("eta", dist.Normal(0.0, omega).to_event(1))
    ka, clearance, volume = (typical * jnp.exp(eta)).T
    y0 = jnp.stack([dose, jnp.zeros_like(dose)], axis=1)
    amounts = npo.odeint("amounts", rhs, y0, time, (ka, clearance / volume), subject=subject)
    predicted = numpyro.deterministic("predicted", amounts[:, 1] / volume[subject])
    numpyro.sample("conc", dist.Normal(predicted, sigma), obs=conc)


def curves(fit, dose, hours):
    """Draws of each subject's concentration at `hours`, with axes (draw, subject, hour)."""
    draws = az.extract(fit, var_names=list(fit.log_prior), num_samples=400, random_seed=0)
    draws = {name: values.transpose("sample", ...).to_numpy() for name, values in draws.items()}
    subject = np.repeat(np.arange(len(dose)), len(hours))
    predict = Predictive(model, draws, return_sites=["predicted"])
    predicted = predict(jax.random.key(0), np.tile(hours, len(dose)), subject, dose)["predicted"]
    return np.reshape(predicted, (-1, len(dose), len(hours)))


def plot(fits, data):
    figure = plt.figure(figsize=(11, 8), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=[3, 1])
    panels = top.subplots(3, 4, sharex=True, sharey=True).ravel()
    hours = np.linspace(0, 5, 60) ** 2
    low, middle, high = np.quantile(curves(fits["mcmc"], data["dose"], hours), [0.05, 0.5, 0.95], 0)
    for i, panel in enumerate(panels):
        rows = data["subject"] == i
        panel.fill_between(hours, low[i], high[i], alpha=0.3, linewidth=0, label="90% interval")
        panel.plot(hours, middle[i], linewidth=1, label="median")
        panel.plot(data["time"][rows], data["conc"][rows], "k.", markersize=4, label="observed")
        panel.set_title(f"Subject {i + 1}", fontsize=9)
    panels[1].legend(frameon=False, fontsize=8)
    top.supxlabel("Hours since the dose")
    top.supylabel("Concentration (mg/L)")

    scalars = [(site, name) for site in ("typical", "omega") for name in PARAMETERS]
    for panel, (site, name) in zip(bottom.subplots(1, 7), [*scalars, ("sigma", "")], strict=True):
        for route, fit in fits.items():
            draws = fit.posterior[site].sel({"parameter": name} if name else {})
            grid, density, _ = az.kde(draws.to_numpy().ravel())
            panel.plot(grid, density, label=route)
        panel.set(xlabel=f"{site} {name}", yticks=[], ylim=0)
    bottom.legend(*panel.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure


if __name__ == "__main__":
    table = pd.read_csv(Path(__file__).parent / "data" / "theophylline.csv")
    data = {
        "time": table["Time"],
        "subject": table["Subject"] - 1,
        "dose": table.groupby("Subject")["Dose"].first().to_numpy(),
        "conc": table["conc"],
    }
    labels = {"dims": {"eta": ["parameter"]}, "coords": {"parameter": PARAMETERS}}
    fits = {
        "mcmc": npo.mcmc(model, data, **labels),
        "marginalize + laplace": npo.laplace(npo.marginalize(model, ["eta"]), data, **labels),
    }
    for route, fit in fits.items():
        kind = "all" if route == "mcmc" else "stats"
        print(route, az.summary(fit, var_names=["typical", "omega", "sigma"], kind=kind), sep="\n")
    plot(fits, data).savefig("theophylline.png", dpi=90)
    print("Saved theophylline.png")
