"""Disease mapping with BYM2, on a simulated map: a mainland, an archipelago and a lone island.

Raw ratios of observed to expected counts are mostly noise in small districts. The model smooths
them, and says where the risk is probably raised.
"""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from matplotlib.collections import PolyCollection
from matplotlib.colors import LogNorm, Normalize
from scipy.spatial import Voronoi

import numpyro_ode as npo


def model(graph, expected, deprivation, cases=None):
    scale = numpyro.sample("scale", npo.fields.PCScale(1.0, 0.01))
    mixing = numpyro.sample("mixing", npo.fields.PCMixing(graph, 0.5, 2 / 3))
    intercept = numpyro.sample("intercept", dist.Normal(0, 5))
    slope = numpyro.sample("slope", dist.Normal(0, 5))
    effect, _ = numpyro.sample("effect", npo.fields.BYM2(graph, scale, mixing))
    with numpyro.plate("district", graph.size):
        risk = numpyro.deterministic("risk", jnp.exp(intercept + slope * deprivation + effect))
        numpyro.sample("cases", dist.Poisson(expected * risk), obs=cases)


def simulate():
    """The data, each district's outline and its true risk."""
    rng = np.random.default_rng(1)
    centres = (np.indices((30, 24)).reshape(2, -1).T + rng.uniform(-0.35, 0.35, (720, 2))) / 2
    cells, (x, y) = Voronoi(centres), centres.T
    coast = 4.3 + 0.5 * np.sin(3 * np.arctan2(y - 5.7, x - 5.7))
    is_land = (np.hypot(x - 5.7, y - 5.7) < coast) | (np.hypot(x - 12.4, y - 8) < 1.3)
    is_land[np.argmin(np.hypot(x - 12.5, y - 3))] = True
    borders = cells.ridge_points[is_land[cells.ridge_points].all(axis=1)]
    graph = npo.fields.Graph(np.cumsum(is_land)[borders] - 1, int(is_land.sum()))
    outlines = [cells.vertices[cells.regions[i]] for i in cells.point_region[is_land]]

    deprivation, noise = rng.normal(size=(2, graph.size))
    pattern = np.sin(x[is_land] / 1.5) * np.cos(y[is_land] / 2)
    risk = np.exp(0.15 * deprivation + 0.7 * pattern + 0.1 * noise)
    expected = rng.lognormal(1.5, 0.8, graph.size)
    data = {"graph": graph, "expected": expected, "deprivation": deprivation}
    return data | {"cases": rng.poisson(expected * risk)}, outlines, risk


def plot(fit, data, outlines, truth):
    figure, panels = plt.subplots(2, 2, figsize=(10, 7), layout="constrained")
    risk, ratios = fit.posterior["risk"], LogNorm(1 / 3, 3, clip=True)
    maps = {
        "Observed / expected": (np.maximum(data["cases"] / data["expected"], 1e-3), ratios),
        "True relative risk": (truth, ratios),
        "Posterior median": (risk.median(["chain", "draw"]), ratios),
        "Probability of a risk above 1": ((risk > 1).mean(["chain", "draw"]), Normalize(0, 1)),
    }
    for panel, (title, (values, norm)) in zip(panels.flat, maps.items(), strict=True):
        colours = "RdBu_r" if norm is ratios else "PuOr_r"
        districts = PolyCollection(outlines, array=np.asarray(values), norm=norm, cmap=colours)
        districts.set(edgecolor="grey", linewidth=0.2)
        panel.add_collection(districts)
        panel.set(title=title, aspect=1, xticks=[], yticks=[])
        ticks = [0.5, 1, 2] if norm is ratios else [0, 0.5, 1]
        figure.colorbar(districts, ticks=ticks, format="%g", shrink=0.7).minorticks_off()
    return figure


if __name__ == "__main__":
    data, outlines, truth = simulate()
    fit = npo.inla(npo.marginalize(model, ["intercept", "slope", "effect"]), data)
    print(fit.summary.to_dataset()[["intercept", "slope", "scale", "mixing"]].to_dataframe().T)
    print(f"Log evidence {fit.attrs['log_evidence']:.1f}")
    print(f"Leave-one-out log score {float(np.log(fit.cpo['cases']).sum()):.1f}")
    plot(fit, data, outlines, truth).savefig("disease_mapping.png", dpi=80)
    print("Saved disease_mapping.png")
