"""The ways in which an engine runs a model: from its prior, for its density, to predict.

Each takes a model that is already bound to its arguments.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, Float, Int
from numpyro import handlers
from numpyro.infer.util import compute_log_probs

from numpyro_ode.infer.layout import Layout, Site, kind_of, transform_of
from numpyro_ode.infer.warn import warn
from numpyro_ode.sites.marginalize import Conditional, conditional_of
from numpyro_ode.sites.marginalize.coordinates import is_scanned, step_of
from numpyro_ode.sites.marginalize.survey import check_plate


class Score(NamedTuple):
    """A model at one position. `log_joint` is in the sites' own units, with no Jacobian."""

    log_joint: Float[Array, ""]
    log_jacobian: Float[Array, ""]
    values: dict[str, Array]
    log_probs: dict[str, Array]
    statuses: dict[str, Int[Array, "..."]]
    conditional: Conditional | None


class PriorDraw(NamedTuple):
    """Unconstrained values, the location and scale of those that have them, and the data."""

    free: dict[str, Array]
    locations_and_scales: dict[str, tuple[Array, Array]]
    observed: dict[str, Array]


def draw_prior(
    model: Callable, key: Array, *, is_marginal: bool = False
) -> tuple[Layout, PriorDraw]:
    """The model's layout, and a draw from its prior.

    A site that cannot be sampled, such as an improper one, is uniform on (-2, 2) as in Stan.
    """

    def draw(site: dict[str, Any]) -> Array | None:
        if site["type"] == "plate":
            check_plate(site)
        if kind_of(site) == "observed":
            _check_data(site)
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
    _, trace = compute_log_probs(seeded, (), {}, {}, sum_log_prob=False)
    sites = {name: Site.of(kind, site) for name, site in trace.items() if (kind := kind_of(site))}
    if conditional_of(trace) is not None and not is_marginal:
        warn(
            "The result lacks the marginalised sites, and the observations that depend on them. "
            "To keep them, apply `marginalize` last, to the whole model with its handlers."
        )
    free, families, observed = {}, {}, {}
    for name, site in sites.items():
        value = trace[name]["value"]
        if site.kind == "latent":
            free[name] = transform_of(trace[name]).inv(value)
            if family := _location_and_scale(trace[name]):
                families[name] = family
        elif site.kind == "observed":
            observed[name] = jnp.broadcast_to(jnp.asarray(value), site.shape)
    shapes = {name: jnp.shape(value) for name, value in free.items()}
    return Layout(sites, shapes), PriorDraw(free, families, observed)


def score(model: Callable, free: dict[str, Array]) -> Score:
    """Run the model at the unconstrained values `free`."""
    return _scored(model, free)[0]


def _scored(model: Callable, free: dict[str, Array]) -> tuple[Score, dict[str, Any]]:
    fixed = handlers.substitute(model, substitute_fn=functools.partial(_constrain, free))
    log_probs, trace = compute_log_probs(_FixedKeys(fixed), (), {}, {}, sum_log_prob=False)
    log_jacobians = [
        transform_of(trace[name]).log_abs_det_jacobian(value, trace[name]["value"])
        for name, value in free.items()
    ]
    kinds = {name: kind_of(site) for name, site in trace.items()}

    def values_of(*wanted: str) -> dict[str, Array]:
        return {name: jnp.asarray(trace[name]["value"]) for name in kinds if kinds[name] in wanted}

    found = Score(
        log_joint=sum(map(jnp.sum, log_probs.values()), jnp.zeros(())),
        log_jacobian=sum(map(jnp.sum, log_jacobians), jnp.zeros(())),
        values=values_of("latent", "deterministic"),
        log_probs=log_probs,
        statuses=values_of("guard"),
        conditional=conditional_of(trace),
    )
    return found, trace


def move(
    model: Callable,
    free: dict[str, Array],
    names: tuple[str, ...],
    place: Callable[[Array, Array, Array], Array],
) -> dict[str, Array]:
    """`free`, with each of `names` replaced in turn by `place(value, location, scale)`."""
    free = dict(free)

    def visit(site: dict[str, Any]) -> Array | None:
        name = site["name"]
        if site["type"] == "sample" and name in names and (family := _location_and_scale(site)):
            free[name] = place(free[name], *family)
            if name == names[-1]:
                raise _Finished
        return _constrain(free, site)

    with contextlib.suppress(_Finished):
        handlers.trace(_FixedKeys(handlers.substitute(model, substitute_fn=visit))).get_trace()
    return free


def score_and_replicate(
    model: Callable, free: dict[str, Array], key: Array
) -> tuple[Score, dict[str, Array]]:
    """The score, and new data. Each new observation takes the old one's place downstream."""
    found, trace = _scored(model, free)
    observed = {name: site for name, site in trace.items() if kind_of(site) == "observed"}
    given = handlers.substitute(model, data={name: found.values[name] for name in free})
    if not _reads_observations(given, {name: site["value"] for name, site in observed.items()}):
        # A second run would be the same up to the draws, and would compile every solve again.
        keys = jax.random.split(key, len(observed))
        drawn = {
            name: redraw(observed[name], key) for name, key in zip(observed, keys, strict=True)
        }
        return found, {name: value for name, value in drawn.items() if value is not None}
    names = set()

    def replace(site: dict[str, Any]) -> Array | None:
        value = redraw(site, numpyro.prng_key()) if kind_of(site) == "observed" else None
        if value is not None:
            names.add(site["name"])
        return value

    again = handlers.substitute(handlers.seed(given, key), substitute_fn=replace)
    trace = handlers.trace(again).get_trace()
    return found, {name: site["value"] for name, site in trace.items() if name in names}


def redraw(site: dict[str, Any], key: Array | None) -> Array | None:
    """A draw of the shape of an observed site's data, if its distribution can be sampled."""
    distribution, shape = site["fn"], jnp.shape(site["value"])
    batch_shape = shape[: len(shape) - distribution.event_dim]
    expanded = distribution.expand(jnp.broadcast_shapes(distribution.batch_shape, batch_shape))
    try:
        return expanded(rng_key=key)
    except NotImplementedError:
        return None


def _reads_observations(model: Callable, observed: dict[str, Array]) -> bool:
    """Whether the model goes on to use the value of any observed site."""

    def run(observed: dict[str, Array]) -> list:
        trace = handlers.trace(_FixedKeys(handlers.substitute(model, data=observed))).get_trace()
        priors = [site["fn"] for site in trace.values() if kind_of(site) == "observed"]
        return [leaf for leaf in jax.tree.leaves(priors) if isinstance(leaf, jax.core.Tracer)]

    jaxpr = jax.make_jaxpr(run)(observed).jaxpr
    used = {id(var) for equation in jaxpr.eqns for var in equation.invars}
    return not used.union(map(id, jaxpr.outvars)).isdisjoint(map(id, jaxpr.invars))


def _constrain(free: dict[str, Array], site: dict[str, Any]) -> Array | None:
    if site["type"] != "sample" or site["name"] not in free:
        return None
    value = free[site["name"]]
    # Inside NumPyro's `scan` a site is one step of the whole, and its bounds may vary by step.
    step = step_of(site)
    return transform_of(site)(value if step is None else value[step])


def _location_and_scale(site: dict[str, Any]) -> tuple[Array, Array] | None:
    """Of each entry of a latent site's unconstrained value, if its prior has them."""
    if is_scanned(site):
        return None
    prior = site["fn"]
    while isinstance(prior, dist.Independent | dist.ExpandedDistribution):
        prior = prior.base_dist
    if type(prior) is dist.MultivariateNormal:
        scale = jnp.linalg.norm(prior.scale_tril, axis=-1)
    elif type(prior) in (dist.Normal, dist.LogNormal, dist.StudentT, dist.Laplace, dist.Cauchy):
        scale = prior.scale
    else:
        return None
    zeros = jnp.zeros(site["fn"].shape(site["kwargs"].get("sample_shape", ())))
    return zeros + prior.loc, zeros + scale


class _Finished(Exception):
    """The rest of the model is of no use, and would only take time to trace."""


class _FixedKeys(numpyro.primitives.Messenger):
    """Serve `numpyro.prng_key()`, which initialises `param` sites, as NumPyro's `MCMC` does."""

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None:
            msg["value"] = jax.random.key(0)


def _check_data(site: dict[str, Any]) -> None:
    try:
        given, expected = jnp.asarray(site["value"]).shape, site["fn"].shape()
    except (TypeError, ValueError):
        raise TypeError(f"The data of site '{site['name']}' are not an array of numbers.") from None
    shapes = (
        f"Site '{site['name']}' has data of shape {given} and a distribution of shape {expected}"
    )
    try:
        size = math.prod(np.broadcast_shapes(given, expected))
    except ValueError:
        raise ValueError(f"{shapes}, which don't match.") from None
    if size > max(map(math.prod, (given, expected))):
        fault = f"{shapes}, so every datum is compared with every prediction. Reshape one of them."
        if math.prod(given) == math.prod(expected) == math.isqrt(size):  # A column against a row.
            raise ValueError(fault)
        warn(fault)
