"""How a failed solve or search becomes a rejected proposal.

A primitive named `x` records its statuses at a *guard*: an observed site `x_status` whose log
probability is zero on success and minus infinity otherwise.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from jaxtyping import Array, ArrayLike, Int, PyTree
from numpyro import handlers
from numpyro.distributions import Distribution, constraints
from numpyro.infer import initialization
from numpyro.primitives import _PYRO_STACK  # NumPyro has no public view of the active handlers.

from numpyro_ode.status import Status

# Valid as a location, a scale, a rate and a probability.
_STAND_IN = 0.5


class _Succeeded(Distribution):
    """All mass on an array of `Status.OK`."""

    support = constraints.real

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.zeros(self.shape(sample_shape), jnp.int32)

    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> Array:
        ok = jnp.all(jnp.equal(value, Status.OK), axis=range(-self.event_dim, 0))
        return jnp.where(ok, 0.0, -jnp.inf)


def guard(name: str, status: Int[Array, "..."]) -> None:
    """Make the model's density zero unless every entry of `status` is `Status.OK`."""
    if numpyro.get_mask() is not False:
        numpyro.sample(
            f"{name}_status",
            _Succeeded(event_shape=jnp.shape(status)),
            obs=status,
            infer={"is_auxiliary": True, "is_guard": True},
        )


def is_guard(site: dict[str, Any]) -> bool:
    """Whether a message or a traced site is a guard. Its value is then an array of statuses."""
    return site["type"] == "sample" and bool(site.get("infer", {}).get("is_guard"))


def guarded_name(guard: str) -> str:
    """The name of the site that a guard stands for."""
    return guard.removesuffix("_status")


def guarded_site(name: str, value: PyTree[Array], status: Int[Array, "..."]) -> PyTree[Array]:
    """Record `value`, which is NaN wherever it failed, with its guard, and hand it to the model.

    A pytree is recorded as one site for each leaf, `name.key`. A prediction goes on with the NaN.
    A density goes on with a finite stand-in, since NaN would raise in NumPyro's argument checks
    and would turn the guard's minus infinity into NaN.
    """

    def record(path: jax.tree_util.KeyPath, leaf: Array) -> None:
        key = jax.tree_util.keystr(path, simple=True, separator=".")
        numpyro.deterministic(f"{name}.{key}" if path else name, leaf)

    jax.tree.map_with_path(record, value)
    guard(name, status)
    if not _is_scoring():
        return value
    failed = jnp.any(status != Status.OK)
    return jax.tree.map(lambda leaf: jnp.where(failed & jnp.isnan(leaf), _STAND_IN, leaf), value)


def _is_scoring() -> bool:
    """Whether the model is being run for its density, as opposed to being simulated from."""

    def active(kind: type) -> list[Any]:
        return [handler for handler in _PYRO_STACK if isinstance(handler, kind)]

    def initialises(handler: handlers.substitute) -> bool:
        strategy = getattr(handler.substitute_fn, "func", handler.substitute_fn)
        return getattr(strategy, "__module__", None) == initialization.__name__

    if numpyro.get_mask() is False or not active(handlers.trace):
        return False
    return (
        not active(handlers.seed)
        or bool(active(handlers.replay))
        or any(map(initialises, active(handlers.substitute)))
    )
