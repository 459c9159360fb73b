"""A multiple-dose study, from CSV to fit, check, visual predictive check and a new regimen.

The data are simulated: 16 subjects took 100 or 200 mg every 12 hours for three days.
"""

from pathlib import Path

import arviz as az
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_ode as npo

PARAMETERS = ["ka", "CL", "V"]  # Absorption (1/h), clearance (L/h) and volume (L) at 70 kg.
ALLOMETRY = np.array([0.0, 0.75, 1.0])


def rhs(t, amount, rates):
    ka, ke = rates
    return {"gut": -ka * amount["gut"], "body": ka * amount["gut"] - ke * amount["body"]}


def model(events):
    with numpyro.plate("parameter", 3):
        typical = numpyro.sample("typical", dist.LogNormal(np.log([1.0, 5.0, 50.0]), 0.5))
        omega = numpyro.sample("omega", dist.LogNormal(np.log(0.3), 0.5))
    sigma = numpyro.sample("sigma", dist.LogNormal(np.log(0.2), 0.5))
    with numpyro.plate("subject", events.n_subjects):
        eta = numpyro.sample("eta", dist.Normal(0.0, omega).to_event(1))
    size = (events.covariate("WT")[:, None] / 70) ** ALLOMETRY
    ka, clearance, volume = (typical * size * jnp.exp(eta)).T

    empty, rates = {"gut": 0.0, "body": 0.0}, (ka, clearance / volume)
    amount = npo.odeint("amount", rhs, empty, events, rates, method="tsit5")
    conc = numpyro.deterministic("conc", amount["body"] / volume[events.subject])
    # At the time of the first dose there is no drug, and its logarithm must still be finite.
    error = dist.LogNormal(jnp.log(conc + 1e-6), sigma)
    numpyro.sample("dv", dist.LeftCensoredDistribution(error, events.cens == 1), obs=events.dv)


def plot_regimens(events, fit):
    """What new subjects of the study's weights would have under two regimens."""
    hours = np.linspace(0, 120, 241)
    regimens = {
        "200 mg every 12 h": npo.Doses(0, 200, "gut", additional=9, interval=12),
        "400 mg every 24 h": npo.Doses(0, 400, "gut", additional=4, interval=24),
    }
    figure, panel = plt.subplots(figsize=(7.5, 4), layout="constrained")
    for name, doses in regimens.items():
        future = {"events": events.at(hours, doses=doses)}
        predicted = npo.predict(model, future, fit, new="subject", draws=200)
        conc = predicted.posterior["conc"].to_numpy().reshape(-1, len(hours))
        print(f"{name}: the last trough is above 2 mg/L in {np.mean(conc[:, -1] > 2):.0%}")
        low, middle, high = np.quantile(conc, [0.05, 0.5, 0.95], axis=0)
        panel.fill_between(hours, low, high, alpha=0.25, linewidth=0)
        panel.plot(hours, middle, label=name)
    panel.set(xlabel="Hours", ylabel="Concentration (mg/L)", title="Median and 90% of new subjects")
    panel.legend(frameon=False)
    return figure


if __name__ == "__main__":
    path = Path(__file__).parent / "data" / "multiple_dose.csv"
    events = npo.read_events(path, compartments=["gut", "body"])
    data = {"events": events}
    print(events)

    marginal = npo.marginalize(model, ["eta"])
    fit = npo.laplace(marginal, data, starts=2, draws=500, coords={"parameter": PARAMETERS})
    found = npo.check(marginal, data, fit, proposals=16)
    print(found)
    fit = npo.mcmc(model, data) if found.corrected is None else found.corrected
    print(az.summary(fit, var_names=["typical", "omega", "sigma"], kind="stats"))

    grid = events.at()
    curves = npo.predict(model, {"events": grid}, fit, draws=300)
    npo.plot_trajectories(curves, grid, "conc", data=events).savefig("trajectories.png", dpi=80)
    studies = npo.predict(model, data, fit, new="subject")
    npo.plot_vpc(studies, events, "dv", by="DOSE", bins=15).savefig("vpc.png", dpi=90)
    plot_regimens(events, fit).savefig("regimens.png", dpi=80)
    print("Saved trajectories.png, vpc.png and regimens.png")
