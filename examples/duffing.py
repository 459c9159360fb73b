"""A forced Duffing oscillator: three gradients of one objective, and propagated uncertainty."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy.integrate import solve_ivp

import numpyro_ode as npo

jax.config.update("jax_enable_x64", True)

Y0, END = np.array([1.0, 0.0]), 20.0
THETA = np.array([0.3, 1.0, 0.5, 0.6])  # Damping, stiffness, cubic stiffness and forcing.
COVARIANCE = np.diag((0.02 * THETA) ** 2)


def rhs(t, y, theta, xp=jnp):
    damping, stiffness, cubic, forcing = theta
    x, v = y
    return xp.array([v, forcing * xp.cos(1.2 * t) - damping * v - stiffness * x - cubic * x**3])


def objective(theta, **options):
    """The final squared speed, plus the integral of the squared displacement."""
    terms = {"terminal": lambda y, _: y[1] ** 2, "running": lambda t, y, _: y[0] ** 2}
    return npo.ode.objective(rhs, Y0, END, theta, **terms, **options)


def reference_gradient():
    """By SciPy and complex steps, which share nothing with the gradients under test."""

    def value(theta):
        def extended(t, z):
            return [*rhs(t, z[:2], theta, np), z[0] ** 2]

        z = solve_ivp(extended, (0, END), [*Y0, 0j], method="DOP853", rtol=3e-14, atol=1e-15).y[
            :, -1
        ]
        return z[1] ** 2 + z[2]

    return np.array([value(THETA + 1e-30j * unit).imag * 1e30 for unit in np.eye(len(THETA))])


def plot_gradients(panel):
    truth, tolerances = reference_gradient(), np.logspace(-3, -11, 9)
    for mode, marker in [("forward", "o"), ("adjoint", "s"), ("discrete", "^")]:
        options = {"method": "tsit5", "sensitivity": mode, "max_steps": 100_000}
        gradients = np.array(
            [jax.grad(objective)(THETA, rtol=rtol, **options) for rtol in tolerances]
        )
        errors = abs(gradients - truth).max(axis=1) / abs(truth).max()
        print(f"{mode:>8}: error {errors[3]:.0e} at rtol=1e-6, and {errors[-1]:.0e} at rtol=1e-11")
        panel.loglog(tolerances, errors, marker=marker, markersize=4, label=mode)
    panel.set(xlabel="rtol", ylabel="Relative error of the gradient")
    panel.invert_xaxis()
    panel.legend(frameon=False)


def plot_band(panel):
    ts = np.linspace(0, END, 200)
    local = npo.ode.sensitivities(rhs, Y0, ts, THETA)
    x, sd = local.ys[:, 0], np.sqrt(local.propagate(COVARIANCE)[:, 0, 0])
    draws = np.random.default_rng(0).multivariate_normal(THETA, COVARIANCE, 2000)
    paths = jax.vmap(lambda theta: npo.ode.solve(rhs, Y0, ts, theta).ys[:, 0])(draws)
    print(
        f"The propagated sd is within {abs(sd[1:] / paths.std(0)[1:] - 1).max():.0%} of Monte Carlo"
    )
    panel[0].plot(ts, x, linewidth=1)
    panel[0].set(ylabel="Displacement")
    panel[1].fill_between(ts, -1.96 * sd, 1.96 * sd, alpha=0.3, linewidth=0, label="$S C S^T$")
    low, high = np.quantile(paths - x, [0.025, 0.975], axis=0)
    panel[1].plot(ts, low, "k--", linewidth=1, label="Monte Carlo")
    panel[1].plot(ts, high, "k--", linewidth=1)
    panel[1].set(xlabel="Time", ylabel="95% band about it")
    panel[1].legend(frameon=False, loc="upper left")


if __name__ == "__main__":
    figure, panels = plt.subplot_mosaic("ab;ac", figsize=(10, 4.5), layout="constrained")
    plot_gradients(panels["a"])
    plot_band([panels["b"], panels["c"]])
    figure.savefig("duffing.png", dpi=90)
    print("Saved duffing.png")
