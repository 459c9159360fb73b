"""Robertson's reactions, whose rates span nine decades, fitted with no word about stiffness.

The data are simulated with SciPy, with 5% noise.
"""

import arviz as az
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.integrate import solve_ivp

import numpyro_ode as npo

RATES = np.array([0.04, 3e7, 1e4])
Y0 = np.array([1.0, 0.0, 0.0])


def rhs(t, y, k):
    a, b, c = y
    slow, fast = k[0] * a - k[2] * b * c, k[1] * b**2
    return [-slow, slow - fast, fast]


def model(time, measured):
    k = numpyro.sample("k", dist.LogNormal(np.log([0.1, 1e7, 3e3]), 2.0).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(0.2))
    y = npo.odeint("y", rhs, Y0, time, k)
    numpyro.sample("measured", dist.LogNormal(jnp.log(y), sigma), obs=measured)


if __name__ == "__main__":
    time = np.logspace(-3, 6, 19)
    options = {"args": (RATES,), "method": "Radau", "rtol": 1e-8, "atol": 1e-16}
    truth = solve_ivp(rhs, (0, time[-1]), Y0, t_eval=time, **options).y.T
    measured = truth * np.random.default_rng(0).lognormal(0, 0.05, truth.shape)
    fit = npo.mcmc(model, {"time": time, "measured": measured}, draws=400)
    print(az.summary(fit, var_names=["k", "sigma"]), f"\nSimulated from k = {RATES}")

    bands = np.quantile(fit.posterior_predictive["measured"], [0.05, 0.5, 0.95], axis=(0, 1))
    figure, panels = plt.subplots(1, 3, figsize=(10, 3), layout="constrained")
    for i, panel in enumerate(panels):
        low, middle, high = bands[..., i]
        panel.fill_between(time, low, high, alpha=0.3, linewidth=0, label="90% predictive")
        panel.loglog(time, middle, linewidth=1, label="median")
        panel.plot(time, measured[:, i], "k.", markersize=4, label="measured")
        panel.set(xlabel="Seconds", title=f"Species {'ABC'[i]}")
    panels[0].set(ylabel="Concentration")
    panels[0].legend(frameon=False)
    figure.savefig("stiff_kinetics.png", dpi=90)
    print("Saved stiff_kinetics.png")
