"""Which entries of the integrand's derivatives are nonzero, from products at generic points."""

import copy
import itertools
from collections.abc import Callable, Collection, Hashable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from numpyro.distributions import biject_to, constraints
from scipy import sparse

from numpyro_ode.modes.generic import generic_vector
from numpyro_ode.sites.failure import guarded_name
from numpyro_ode.sites.marginalize.coordinates import Site, centre, transform_of
from numpyro_ode.sites.marginalize.function import Function
from numpyro_ode.sites.marginalize.survey import Call, Survey, is_unobserved, trace_alone
from numpyro_ode.sites.marginalize.terms import Key, Terms, flatten, own_part, read_terms, total
from numpyro_ode.status import Status

_BATCH = 16
# Below this many latents, optimising the probes' code takes longer than running it.
_SMALL = 500


class _Point(NamedTuple):
    """Each site lies at `weight` times its prior's centre, plus an offset of about `spread`."""

    weight: float
    spread: float
    sign: int = 0  # Of the latents' offsets, which decides many a branch; 0 is at random.
    far_site: int = -1  # Which kept site lies a further `distance` away.
    distance: float = 0
    seed: int = 0


# A tiny offset survives covariates of any size. All these are used, where the model is finite.
_POINTS = [_Point(1, 1e-5), _Point(1, 0.5, 1), _Point(1, 0.5, -1), _Point(0, 0.3)]
_SPARE_POINTS = [_Point(1, 1e-14), _Point(0, 1e-5), *[_Point(1, 1), _Point(0, 1)] * 6]
_DISTANCES = [4, -4, 8, -8, 12, -12, 16, -16]
# A block with this share of its entries is stored whole, so the rest needn't be found.
_FULL_ENOUGH = 0.6


def trace_exploration(call: Call, survey: Survey, given: dict, owner: Hashable) -> Function:
    """The terms as a function of a point, the idle latents, and their offsets."""
    layout = survey.layout
    latents = layout.by_name

    def explore(point: tuple, idle: Array, offsets: Array) -> Terms:
        weight, spread, far_site, distance, seed = point
        parts = layout.split(offsets)

        def shaken(name: str, x: Array) -> Array:
            index = survey.inputs.index(name)
            noise = generic_vector(x.size, x.dtype, seed * len(survey.inputs) + index)
            return x + spread * noise.reshape(x.shape) + distance * (index == far_site)

        def choose(site: Site) -> Array | None:
            name = site["name"]
            if name in given:
                return given[name]
            if site["type"] == "param" and name in survey.inputs:
                transform = biject_to(site["kwargs"].get("constraint", constraints.real))
                free = jax.tree.map(transform.inv, site["fn"](*site["args"], **site["kwargs"]))
                return jax.tree.map(lambda x: transform(shaken(name, jnp.asarray(x, float))), free)
            if not is_unobserved(site):
                return None
            if name in latents:
                x = weight * centre(site, latents[name].transform(site)) + own_part(site, parts)
                return latents[name].value(site, x)
            if site["fn"].support.is_discrete:
                raise ValueError(
                    f"Site '{name}' is discrete and has no data. If it is an observation, pass its "
                    "data. Otherwise sum it out, as `MixtureSameFamily` does."
                )
            return transform_of(site)(shaken(name, weight * centre(site, transform_of(site))))

        return read_terms(trace_alone(call, choose), survey, offsets, idle, fisher=False)

    return Function.trace(explore, *_arguments(_POINTS[0], layout.size), owner=owner)


def _arguments(point: _Point, size: int) -> tuple:
    rng, dtype = np.random.default_rng(point.seed), jnp.result_type(float)
    signs = point.sign or rng.choice([-1, 1], size)
    offsets = (point.spread * signs * rng.uniform(0.5, 1.5, size)).astype(dtype)
    numbers = np.array([point.weight, point.spread, point.far_site, point.distance], dtype)
    where = *numbers, np.uint32(point.seed + 1)
    return where, np.zeros(size, bool), offsets


class Probes:
    """The Hessian of the sum of some terms, and the Jacobian of every term.

    An entry counts as nonzero if it is so at any of the points.
    """

    def __init__(self, exploration: Function, survey: Survey) -> None:
        self.size = size = survey.layout.size
        self._exploration = exploration
        self._linearise, self._multiply = _programs(size < _SMALL)
        self._dtype = jnp.result_type(float)
        self._values = np.random.default_rng(0).uniform(1, 2, size).astype(self._dtype)
        self._nans = np.full(size, np.nan, self._dtype)
        self._idle = np.zeros(size, bool)
        shapes = jax.eval_shape(exploration, *_arguments(_POINTS[0], size)).logs
        self.sizes: dict[Key, int] = {key: shapes[key].size for key in sorted(shapes)}
        self._points: list[_Point] = []
        self._linear: list[tuple] = []
        faults = []
        for seed, point in enumerate([*_POINTS, *_SPARE_POINTS]):
            if seed < len(_POINTS) or not self._points:
                faults.append(self._add(point._replace(seed=seed)))
        if not self._points:
            raise ValueError(
                "`marginalize` can't find the Hessian's structure, since the model is not finite "
                f"at any point that it tried. At the centre of the priors, {faults[0]}"
            )
        self._look_further(len(survey.inputs))

    def _look_further(self, kept_sites: int) -> None:
        """Add far points, if they show that some zeros were only underflow.

        A kernel's are, while its length scale is far below the data's. Such a zero still passes on
        a NaN, and so does one in a design matrix, which no point will change.
        """
        labels = np.full(self.size, -1)
        sample = np.random.default_rng(0).permutation(self.size)[:_BATCH]
        labels[sample] = np.arange(len(sample))
        formal, found = self._touches(0, labels, self._nans).nnz, self.hessian(labels)
        for site, distance in itertools.product(range(kept_sites), _DISTANCES):
            if found.nnz >= _FULL_ENOUGH * formal:
                return
            if self._add(self._points[0]._replace(far_site=site, distance=distance)) is None:
                before, found = found, self.hessian(labels)
                if found.nnz == before.nnz:
                    del self._points[-1], self._linear[-1]

    def _add(self, point: _Point) -> str | None:
        """Use `point` from now on, or say what is wrong there."""
        gradient, push, *findings = self._at(point, self.sizes)
        if (fault := _fault(*findings)) is None:
            self._points.append(point)
            self._linear.append((gradient, push))
        return fault

    def of(self, keys: Collection[Key], idle: Bool[np.ndarray, " size"] | None = None) -> "Probes":
        """The same, with the Hessian of these terms alone."""
        other = copy.copy(self)
        other._idle = self._idle if idle is None else idle
        other._linear = [other._at(point, keys)[:2] for point in self._points]
        return other

    def reached(self) -> Bool[np.ndarray, " size"]:
        """The latents on which the chosen terms depend."""
        return np.any([np.asarray(gradient) != 0 for gradient, _ in self._linear], axis=0)

    def hessian(self, labels: Int[np.ndarray, " size"]) -> sparse.csr_array:
        return self._touches(0, labels, self._values)

    def jacobian(self, labels: Int[np.ndarray, " size"]) -> sparse.csr_array:
        return self._touches(1, labels, self._values)

    def formal_jacobian(self, labels: Int[np.ndarray, " size"]) -> sparse.csr_array:
        """As `jacobian`, but a dependence counts even if it is multiplied by zero."""
        return self._touches(1, labels, self._nans)

    def _at(self, point: _Point, keys: Collection[Key]) -> tuple:
        where, _, offsets = _arguments(point, self.size)
        weights = {key: self._dtype.type(key in keys) for key in self.sizes}
        return self._linearise(self._exploration, weights, where, self._idle, offsets)

    def _touches(self, which: int, labels: np.ndarray, values: np.ndarray) -> sparse.csr_array:
        count, blocks = labels.max() + 1, []
        for first in range(0, max(count, 1), _BATCH):
            probes = np.where(labels == np.arange(first, first + _BATCH)[:, None], values, 0)
            hits = [np.asarray(self._multiply(which, push, probes)) for _, push in self._linear]
            blocks.append(sparse.csr_array(np.any(hits, axis=0)[: count - first]))
        return sparse.csr_array(sparse.vstack(blocks).T)


def _fault(terms: Terms, is_smooth: Array) -> str | None:
    for name, statuses in terms.statuses.items():
        if (worst := int(np.max(np.asarray(statuses), initial=0))) != Status.OK:
            return f"'{guarded_name(name)}' fails. {Status(worst).advice}"
    for (name, _), logs in terms.logs.items():
        if not np.all(np.isfinite(np.asarray(logs))):
            return f"site '{name}' is NaN or impossible. Check its data for missing values."
    return None if is_smooth else "a second derivative is not finite."


@cache
def _programs(is_small: bool) -> tuple[Callable, Callable]:
    options = {"xla_backend_optimization_level": 0} if is_small else {}
    jit = partial(jax.jit, compiler_options=options)
    return jit(_linearise), jit(_multiply, static_argnums=0)


def _linearise(
    exploration: Function, weights: dict, point: tuple, idle: Array, offsets: Array
) -> tuple[Array, Any, Terms, Array]:
    def weighted(offsets: Array) -> tuple[Array, Terms]:
        terms = exploration(point, idle, offsets)
        return total({key: weights[key] * logs for key, logs in terms.logs.items()}), terms

    def slopes(offsets: Array) -> tuple[tuple[Array, Array], Terms]:
        gradient, terms = jax.grad(weighted, has_aux=True)(offsets)
        return (gradient, flatten(terms.logs)), terms

    (gradient, _), push, terms = jax.linearize(slopes, offsets, has_aux=True)
    return gradient, push, terms, jnp.all(jnp.isfinite(gradient + push(jnp.ones_like(offsets))[0]))


def _multiply(which: int, push: Any, probes: Float[Array, "batch size"]) -> Bool[Array, "batch _"]:
    return jax.vmap(push)(probes)[which] != 0
