"""The three ways in which an engine runs a model: from its prior, for its density, to predict."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
from jaxtyping import Array, Float, Int
from numpyro import handlers
from numpyro.infer.util import compute_log_probs

from numpyro_ode.infer.layout import Layout, Site, kind_of, transform_of
from numpyro_ode.infer.warn import warn


class Score(NamedTuple):
    """A model at one position. `log_joint` is in the sites' own units, with no Jacobian."""

    log_joint: Float[Array, ""]
    log_jacobian: Float[Array, ""]
    values: dict[str, Array]
    log_probs: dict[str, Array]
    statuses: dict[str, Int[Array, "..."]]


def draw_prior(model: Callable, arguments: dict, key: Array) -> tuple[Layout, dict, dict]:
    """The model's layout, an unconstrained draw from its prior, and its observed values.

    A site that cannot be sampled, such as an improper one, is uniform on (-2, 2) as in Stan.
    """

    def draw(site: dict[str, Any]) -> Array | None:
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise ValueError(
                f"Plate '{site['name']}' subsamples, which makes the density random. "
                "Remove its `subsample_size`."
            )
        if kind_of(site) != "latent" or site["value"] is not None:
            return None
        transform, key = transform_of(site), site["kwargs"]["rng_key"]
        sample_shape = site["kwargs"]["sample_shape"]
        try:
            return site["fn"](rng_key=key, sample_shape=sample_shape)
        except NotImplementedError:
            shape = transform.inverse_shape(site["fn"].shape(sample_shape))
            return transform(jax.random.uniform(key, shape, minval=-2, maxval=2))

    seeded = handlers.substitute(handlers.seed(model, key), substitute_fn=draw)
    # The log probabilities are unused, but their trace is part of the model's fingerprint.
    _, trace = compute_log_probs(seeded, (), arguments, {}, sum_log_prob=False)
    sites = {name: Site.of(kind, site) for name, site in trace.items() if (kind := kind_of(site))}
    free, observed = {}, {}
    for name, site in sites.items():
        value = trace[name]["value"]
        if site.kind == "latent":
            free[name] = transform_of(trace[name]).inv(value)
        elif site.kind == "observed":
            observed[name] = jnp.broadcast_to(jnp.asarray(value), site.shape)
            _check_broadcast(name, trace[name])
    return Layout(sites, {name: jnp.shape(value) for name, value in free.items()}), free, observed


def score(model: Callable, arguments: dict, free: dict[str, Array]) -> Score:
    """Run the model at the unconstrained values `free`."""

    def constrain(site: dict[str, Any]) -> Array | None:
        if site["type"] != "sample" or site["name"] not in free:
            return None
        value = free[site["name"]]
        # Inside NumPyro's `scan` a site is one step of the whole, and its bounds may vary by step.
        step = site["infer"].get("_scan_current_index")
        return transform_of(site)(value if step is None else value[step])

    fixed = _FixedKeys(handlers.substitute(model, substitute_fn=constrain))
    log_probs, trace = compute_log_probs(fixed, (), arguments, {}, sum_log_prob=False)
    log_jacobians = [
        transform_of(trace[name]).log_abs_det_jacobian(value, trace[name]["value"])
        for name, value in free.items()
    ]
    kinds = {name: kind_of(site) for name, site in trace.items()}

    def values_of(*wanted: str) -> dict[str, Array]:
        return {name: jnp.asarray(trace[name]["value"]) for name in kinds if kinds[name] in wanted}

    return Score(
        log_joint=sum(map(jnp.sum, log_probs.values()), jnp.zeros(())),
        log_jacobian=sum(map(jnp.sum, log_jacobians), jnp.zeros(())),
        values=values_of("latent", "deterministic"),
        log_probs=log_probs,
        statuses=values_of("guard"),
    )


def replicate(model: Callable, arguments: dict, latents: dict, key: Array) -> dict[str, Array]:
    """New data given `latents`. Each new observation takes the old one's place downstream."""
    drawn = set()

    def redraw(site: dict[str, Any]) -> Array | None:
        if kind_of(site) != "observed":
            return None
        distribution, shape = site["fn"], jnp.shape(site["value"])
        batch_shape = shape[: len(shape) - distribution.event_dim]
        expanded = distribution.expand(jnp.broadcast_shapes(distribution.batch_shape, batch_shape))
        try:
            value = expanded(rng_key=numpyro.prng_key())
        except NotImplementedError:
            return None
        drawn.add(site["name"])
        return value

    seeded = handlers.substitute(handlers.seed(model, key), data=latents)
    trace = handlers.trace(handlers.substitute(seeded, substitute_fn=redraw)).get_trace(**arguments)
    return {name: site["value"] for name, site in trace.items() if name in drawn}


class _FixedKeys(numpyro.primitives.Messenger):
    """Serve `numpyro.prng_key()`, which initialises `param` sites, as NumPyro's `MCMC` does."""

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None:
            msg["value"] = jax.random.key(0)


def _check_broadcast(name: str, site: dict[str, Any]) -> None:
    given, expected = jnp.shape(site["value"]), site["fn"].shape()
    if math.prod(jnp.broadcast_shapes(given, expected)) > max(map(math.prod, (given, expected))):
        warn(
            f"Site '{name}' has data of shape {given} and a distribution of shape {expected}, so "
            "every datum is compared with every prediction. Reshape one to match the other."
        )
