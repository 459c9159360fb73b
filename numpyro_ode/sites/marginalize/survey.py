"""What sites a model has, and which of them the latents can change."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.primitives import _PYRO_STACK, Messenger  # NumPyro has no public view of its stack.

from numpyro_ode.sites.marginalize.coordinates import (
    WRAPPERS,
    Latent,
    Layout,
    Site,
    Subspace,
    shape_of,
    step_of,
    transform_of,
)
from numpyro_ode.sites.marginalize.function import Function

type Call = Callable[[], object]


@dataclass(frozen=True)
class Survey:
    """Every sample site is a latent, observed or kept."""

    layout: Layout
    observed: tuple[str, ...]
    shapes: tuple
    """Of the latents and the observations, so that equal surveys have the same terms."""
    inputs: tuple[str, ...]
    """The kept sites and the params."""
    children: tuple[str, ...]
    """The kept sites whose prior depends on a latent, and so is part of the integrand."""
    shown: tuple[str, ...]
    """The deterministic sites that depend on no latent."""
    hidden: frozenset[str]
    """The sites that the marginal model doesn't have."""


def trace_alone(call: Call, choose: Callable[[Site], Array | None]) -> dict[str, Site]:
    """Run the model out of sight of the active handlers, with the values that `choose` gives.

    `handlers.block` wouldn't do: a primitive looks at all the handlers to decide what a failed
    solve returns, and here that must be NaN, which confines the failure to its own subject.
    """
    outer = _PYRO_STACK[:]
    _PYRO_STACK.clear()
    try:
        seeded = handlers.seed(handlers.substitute(call, substitute_fn=choose), rng_seed=0)
        return handlers.trace(seeded).get_trace()
    finally:
        _PYRO_STACK[:] = outer


def is_unobserved(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def survey(call: Call, sites: Sequence[str]) -> Survey:
    """Trace the model with every latent at one traced offset, and see what that reaches."""
    trace: dict[str, Site] = {}
    subspaces: dict[str, Subspace | None] = {}
    latents: list[Latent] = []
    watch = _Watch()

    def run(offset: Array) -> dict:
        def choose(site: Site) -> Array | None:
            if not is_unobserved(site):
                return None
            name, support = site["name"], site["fn"].support
            watch.check(site)
            if name in sites and support.is_discrete:
                raise ValueError(
                    f"Site '{name}' is discrete, and `marginalize` integrates only continuous "
                    "sites. Sum it out instead, as `MixtureSameFamily` does."
                )
            subspaces[name] = Subspace.of(site) if name in sites else None
            if support.is_discrete:
                return jnp.zeros(shape_of(site), int)
            transform = transform_of(site)
            x = jnp.zeros(transform.inverse_shape(shape_of(site)))
            return transform(x + offset if name in sites else x)

        def watched() -> None:
            with watch:
                call()

        trace.update(trace_alone(watched, choose))
        _check_names(trace, sites, set(subspaces))
        latents.extend(_latent(trace[name], subspaces[name]) for name in sites)
        return {
            name: (site["value"], site["fn"].log_prob(site["value"]) if name in subspaces else 0)
            for name, site in trace.items()
            if site["type"] == "deterministic" or (name in subspaces and name not in sites)
        }

    depends = Function.trace(run, 0.0).dependence()
    kept = [name for name in depends if name in subspaces]
    for name in kept:
        if depends[name][0]:
            raise ValueError(
                f"The support of site '{name}' depends on a marginalised site. Marginalise "
                f"'{name}' too, or rewrite it with fixed bounds."
            )
    observed = [n for n, site in trace.items() if site["type"] == "sample" and site["is_observed"]]
    params = [name for name, site in trace.items() if site["type"] in ("param", "mutable")]
    derived = {name: _any(depends[name][0]) for name in depends if name not in kept}
    return Survey(
        layout=Layout(tuple(latents)),
        observed=tuple(observed),
        shapes=shapes_of(trace, exclude=kept),
        inputs=(*kept, *params),
        children=tuple(name for name in kept if depends[name][1]),
        shown=tuple(name for name, varies in derived.items() if not varies),
        hidden=frozenset([*sites, *observed, *(name for name in derived if derived[name])]),
    )


def shapes_of(trace: dict[str, Site], exclude: Sequence[str]) -> tuple:
    return tuple(
        (name, site["fn"].shape(), jnp.shape(site["value"]))
        for name, site in trace.items()
        if site["type"] == "sample" and name not in exclude
    )


def check_plate(site: Site) -> None:
    size, subsample_size = site["args"]
    if subsample_size not in (None, size) or (
        site["value"] is not None and len(site["value"]) != size
    ):
        raise ValueError(
            f"Plate '{site['name']}' subsamples, which makes the density random. Remove its "
            "`subsample_size`."
        )


class _Watch(Messenger):
    """Refuse the model forms in which NumPyro can't give a site the value that it is asked to."""

    in_reverse = False

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "plate":
            check_plate(msg)
        elif msg["type"] == "control_flow":
            self.in_reverse = msg["fn"].__name__ == "scan_wrapper" and msg["args"][4]

    def check(self, site: Site) -> None:
        if self.in_reverse and step_of(site) is not None:
            raise ValueError(
                f"Site '{site['name']}' is sampled in a `scan` with `reverse=True`, where NumPyro "
                "substitutes values in the wrong order. Reverse the inputs instead."
            )


def _any(tree: object) -> bool:
    return any(jax.tree.leaves(tree))


def _latent(site: Site, subspace: Subspace | None) -> Latent:
    shape = jnp.shape(site["value"])
    distribution = site["fn"]
    while isinstance(distribution, WRAPPERS):
        if isinstance(distribution, dist.MaskedDistribution):
            break
        distribution = distribution.base_dist
    is_masked = isinstance(distribution, dist.MaskedDistribution)
    shape = shape if subspace else transform_of(site).inverse_shape(shape)
    return Latent(site["name"], tuple(shape), is_masked, subspace)


def _check_names(trace: dict[str, Site], sites: Sequence[str], reached: set[str]) -> None:
    unobserved = [name for name, site in trace.items() if is_unobserved(site)]
    for name in unobserved:
        if name not in reached:
            raise ValueError(
                f"Site '{name}' is renamed outside the `scan` or `cond` that samples it, so "
                "NumPyro can't give it a value. Move the `scope` inside the body."
            )
    for name in sites:
        if name in unobserved:
            continue
        if name not in trace:
            fault = "is not in the model"
        elif trace[name]["type"] == "sample":
            fault = "is observed"
        else:
            fault = f"is a `{trace[name]['type']}` site, not a `sample` site"
        raise ValueError(
            f"Site '{name}' {fault}, so it can't be marginalised. The unobserved sample sites "
            f"are {unobserved}."
        )
