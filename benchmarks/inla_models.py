"""The models and data of the `inla` benchmarks."""

import json
import runpy
from pathlib import Path

import harness
import jax.numpy as jnp
import marginalize_models
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_ode as npo


def accidents(edges, population, y):
    beta0 = numpyro.sample("beta0", dist.Normal())
    sigma = numpyro.sample("sigma", dist.HalfNormal())
    rho = numpyro.sample("rho", dist.Beta(0.5, 0.5))
    effect, _ = numpyro.sample("tract", npo.fields.BYM2(edges, sigma, rho))
    numpyro.sample("y", dist.Poisson(population * jnp.exp(beta0 + effect)), obs=y)


def new_york():
    """The marginal model and its data."""
    raw = json.loads((harness.reference("nyc_bym2") / "data.json").read_text())
    data = {"edges": np.column_stack([raw["node1"], raw["node2"]]) - 1, "y": np.array(raw["y"])}
    data["population"] = np.array(raw["E"], float)
    return npo.marginalize(accidents, ["tract", "beta0"]), data


def epidemic():
    example = runpy.run_path(Path(__file__).resolve().parents[1] / "examples" / "epidemic.py")
    return npo.marginalize(example["model"], example["LATENTS"]), example["simulate"]()[0]


def counts(edges, y):
    level = numpyro.sample("level", dist.Normal(0, 5))
    scale = numpyro.sample("scale", npo.fields.PCScale(1, 0.05))
    field = numpyro.sample("field", npo.fields.ICAR(edges, scale))
    numpyro.sample("y", dist.Poisson(jnp.exp(level + field)), obs=y)


def lattice(side):
    """The counts of the `marginalize` benchmark, under an intrinsic field."""
    data = marginalize_models.lattice(side).data
    data = {"edges": np.column_stack([data["first"], data["second"]]), "y": data["y"]}
    return npo.marginalize(counts, ["field", "level"]), data
