"""4D-Var on the Lorenz-96 model, in state space and in observation space, on simulated data.

python examples/lorenz96_4dvar.py [figure.png]
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import numpyro_ode as npo
from numpyro_ode import modes

jax.config.update("jax_enable_x64", True)

SIZE, NOISE = 40, 0.3
TIMES = np.array([0.1, 0.2, 0.3])
STATIONS = np.arange(0, 27, 3)  # The last third of the ring is not observed.


def lorenz96(t, x, forcing):
    return (jnp.roll(x, -1) - jnp.roll(x, 2)) * jnp.roll(x, 1) - x + forcing


def forecast(x0, times):
    return npo.ode.solve(lorenz96, x0, times, 8.0).ys


def observe(x0, _=None):
    return forecast(x0, TIMES)[:, STATIONS]


def main(path="lorenz96_4dvar.png"):
    rng = np.random.default_rng(0)
    ring = np.arange(SIZE)
    chord = SIZE / np.pi * np.abs(np.sin(np.pi * (ring[:, None] - ring) / SIZE))
    background_cov = np.exp(-chord / 2)
    root = np.linalg.cholesky(background_cov)
    truth = np.asarray(forecast(8 + rng.normal(size=SIZE), np.array([3.0]))[0])
    background = truth + root @ rng.normal(size=SIZE)
    y = observe(truth) + NOISE * rng.normal(size=(len(TIMES), len(STATIONS)))

    # Primal: least squares in whitened coordinates u, whose prior is N(0, I).
    def state(u):
        return background + root @ u

    def residuals(u, y):
        return (observe(state(u)) - y) / NOISE, u

    primal = modes.minimise(residuals, jnp.zeros(SIZE), y, solver=modes.GaussNewtonCG())
    # Dual: each step solves for 27 observations, not for 40 states, and B needs no square root.
    dual = modes.Assimilation(observe, y, background, background_cov, NOISE**2).mode()
    gap = np.abs(state(primal.value) - dual.value).max()
    print(f"Primal: {primal.steps} steps. Dual: {dual.steps} steps. They differ by {gap:.0e}.")

    posterior = modes.gauss_newton(residuals, primal.value, y)
    kernel, at_mode = modes.averaging_kernel(posterior, 1.0), residuals(primal.value, y)
    print(f"Degrees of freedom:  {modes.degrees_of_freedom(kernel).value:.1f} of {y.size}")
    print(f"Information:         {modes.information_content(posterior, 1.0).value:.1f} nats")
    print(f"Reduced chi-squared: {modes.reduced_chi_squared(at_mode, SIZE):.2f}")
    print(f"Log evidence:        {modes.log_evidence(posterior, at_mode, 1.0, NOISE**2).value:.1f}")

    analysis = modes.PushForward(posterior, state)
    # The kernel of the whitened coordinates, taken back to the state's.
    physical = root @ kernel.as_matrix() @ np.linalg.inv(root)
    plot(truth, background, analysis.centre, np.sqrt(analysis.variances()), physical).savefig(path)
    return gap


def plot(truth, background, analysis, sd, kernel):
    figure, (left, right) = plt.subplots(
        1, 2, figsize=(10, 3.6), dpi=90, width_ratios=(1.6, 1), layout="constrained"
    )
    ring, error = np.arange(SIZE), analysis - truth
    left.axhline(0, color="black", linewidth=0.8)
    left.fill_between(ring, error - 2 * sd, error + 2 * sd, alpha=0.25, linewidth=0)
    left.plot(ring, error, label="analysis, with 2 sd")
    left.plot(ring, background - truth, "--", color="grey", label="background")
    left.plot(STATIONS, 0 * STATIONS, "^", color="C1", label="station")
    left.set(xlabel="Grid point", ylabel="Initial state minus truth", title="Posterior band")
    left.legend(frameon=False, ncols=3, loc="upper left")
    left.margins(x=0.01, y=0.15)
    image = right.imshow(kernel, cmap="RdBu_r", vmin=-1, vmax=1)
    right.set(xlabel="Change in the true state", ylabel="Response", title="Averaging kernel")
    figure.colorbar(image)
    return figure


if __name__ == "__main__":
    main(*sys.argv[1:])
