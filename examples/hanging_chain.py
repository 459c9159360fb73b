"""An `argmin` inside NUTS: weigh a load by the shape of the elastic chain that carries it.

    python examples/hanging_chain.py [figure.png]

The chain rests where its energy is least. The photograph of it is simulated.
"""

import sys

import arviz as az
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_ode as npo

LINKS, LOADED = 8, 1
ENDS = np.array([[0.0, 0.0], [1.0, 0.0]])
TRUTH = {"stiffness": 150.0, "load": 5.0, "noise": 0.015}


def with_ends(joints):
    return jnp.concatenate([ENDS[:1], joints, ENDS[1:]])


def energy(joints, args):
    """Each joint weighs one unit, and one also carries the load."""
    stiffness, load = args
    stretch = jnp.linalg.norm(jnp.diff(with_ends(joints), axis=0), axis=1) - 1 / LINKS
    return stiffness * jnp.sum(stretch**2) / 2 + jnp.sum(joints[:, 1]) + load * joints[LOADED, 1]


def model(photograph=None):
    stiffness = numpyro.sample("stiffness", dist.LogNormal(5.0, 1.0))
    load = numpyro.sample("load", dist.LogNormal(1.0, 1.0))
    noise = numpyro.sample("noise", dist.HalfNormal(0.05))
    across = np.linspace(0, 1, LINKS + 1)[1:-1]
    sagging = np.stack([across, 2 * across * (across - 1)], axis=1)
    joints = npo.argmin("joints", energy, sagging, (stiffness, load))
    numpyro.sample("photograph", dist.Normal(joints, noise).to_event(2), obs=photograph)


def main(path="hanging_chain.png"):
    simulate = numpyro.infer.Predictive(numpyro.handlers.condition(model, TRUTH), num_samples=1)
    photograph = np.asarray(simulate(jax.random.key(0))["photograph"][0])
    result = npo.mcmc(model, {"photograph": photograph})
    print(az.summary(result, var_names=list(TRUTH)))
    plot(photograph, result.posterior).savefig(path)
    return result


def plot(photograph, posterior):
    figure, (left, right) = plt.subplots(
        1, 2, figsize=(9, 3.2), dpi=90, width_ratios=(1.6, 1), layout="constrained"
    )
    for joints in posterior["joints"].values[0, ::20]:
        (drawn,) = left.plot(*with_ends(joints).T, color="C0", alpha=0.25, linewidth=0.8)
    (seen,) = left.plot(*photograph.T, "o", color="black", markersize=4)
    left.legend([drawn, seen], ["posterior draws", "photograph"], frameon=False, loc="upper center")
    left.set(xlabel="Across", ylabel="Height", aspect="equal", title="The chain at rest")
    draws = (posterior[name].values.ravel() for name in ("stiffness", "load"))
    right.plot(*draws, ".", alpha=0.15, markersize=3)
    right.plot(TRUTH["stiffness"], TRUTH["load"], "*", color="C1", markersize=12, label="truth")
    right.set(xlabel="Stiffness", ylabel="Load", title="Posterior")
    right.legend(frameon=False)
    return figure


if __name__ == "__main__":
    main(*sys.argv[1:])
