"""A model with its data, as a log density over one flat, unconstrained vector."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpyro import handlers

from numpyro_ode.bounds import check_bounds
from numpyro_ode.infer import runs
from numpyro_ode.infer.data import Data, with_traced_floats
from numpyro_ode.infer.failures import bit_masks
from numpyro_ode.infer.latents import with_latents
from numpyro_ode.infer.layout import Layout
from numpyro_ode.infer.mistakes import with_remedies
from numpyro_ode.infer.programs import compile_in_background, programs_of
from numpyro_ode.infer.tables import warn_of_ignored_censoring
from numpyro_ode.infer.warn import warn
from numpyro_ode.sites.fingerprint import fingerprint
from numpyro_ode.sites.marginalize import Marginal
from numpyro_ode.words import in_words

# The shape of a key's data, which NumPy can make with no compilation.
KEY = jax.ShapeDtypeStruct((2,), np.uint32)


class Point(NamedTuple):
    """The density at a position: minus infinity, with no gradient, where anything failed.

    `failures` has a bit mask for each guard. `inner` is the mode of a marginal model's latents,
    where an evaluator has found it.
    """

    position: Float[Any, " size"]
    log_density: Float[Any, ""]
    gradient: Float[Any, " size"]
    failures: Int[Any, " guards"]
    inner: Float[Any, " latents"] | None = None


class Evaluate(Protocol):
    """The density at a position. A point `near` it gives an inner search a better start."""

    def __call__(self, position: np.ndarray, near: Point | None = None, /) -> Point: ...


class Density:
    """The posterior of `model` given `data`. Make and use it under `jax.enable_x64`.

    The model is traced afresh for every fit, since it may read variables that have changed.
    Compiled programs are used again if that trace is the same.

    For a marginal model, `layout` has the kept sites and `whole` has the original model's. If it
    is to be `exact`, the latents' standardised residuals follow the kept sites in a position.
    """

    layout: Layout
    whole: Layout

    def __init__(self, model: Callable, data: Any, *, exact: bool = False) -> None:
        self.model = model.model if isinstance(model, Marginal) else model
        arguments = Data(self.model, data, traced=False).arguments()
        with with_remedies():
            self.marginal = model.prepared(**arguments) if isinstance(model, Marginal) else None
            self.exact = exact and self.marginal is not None
            prior = with_traced_floats(self.model, data, self._trace_prior)
        check_bounds(prior.jaxpr)
        if arguments and not self.whole.names("observed", "factor"):
            warn("No site is observed, so the result is the prior. Give `sample` data as `obs=`.")
        if not self.whole.size:
            raise ValueError("The model has no unknowns: every `sample` site in it is observed.")
        if params := self.whole.names("param"):
            warn(
                f"`numpyro.param` sites stay at their initial values: {in_words(params)}. To "
                "estimate one, sample it from a prior, which may be `ImproperUniform`."
            )
        self.fingerprint = (repr((self.layout, self.whole)), fingerprint(prior.jaxpr))
        warn_of_ignored_censoring(self.model, self.data)
        self._programs = programs_of(self.model, self.fingerprint)
        self.guards = self.layout.names("guard")
        self.position = jax.ShapeDtypeStruct((self.layout.size,), np.float64)
        self.score = jax.jit(self._score)
        self.found = jax.jit(self._found)
        self.lends = bool(self.marginal and self.whole.names("guard"))
        self._prior = self.program("prior", lambda: prior, quick=True)

    def original(self, floats: list) -> Callable[[], Any]:
        """The user's model with its arguments, given the traced stand-ins for `self.floats`."""
        return functools.partial(self.model, **self.data.arguments(floats[: len(self.data.floats)]))

    def bound(self, floats: list) -> Callable[[], Any]:
        """The same for the model whose density this is."""
        if self.marginal is None:
            return self.original(floats)
        *data, start = floats
        marginal = functools.partial(self.marginal.starting_at(start), **self.data.arguments(data))
        return functools.partial(with_latents, marginal) if self.exact else marginal

    def start_inner_searches_at(self, mode: Any) -> None:
        """Fix where a marginal model's searches start, before the draws that depend on it."""
        if mode is not None:
            self.floats = [*self.data.floats, jax.device_put(np.asarray(mode))]

    def point(self, position: Array, floats: list) -> Point:
        """The density at a traced position."""
        return self.found(position, floats, np.float64(1))[0]._replace(inner=None)

    def program(self, name: Any, trace: Callable[[], Any], *, quick: bool = False) -> Callable:
        """The compiled program `name`, bound to `floats`, which are its last argument.

        `quick` is for a program that runs for less time than it would take to optimise.
        """
        if name not in self._programs:
            options = {"xla_backend_optimization_level": 0} if quick else {}
            self._programs[name] = compile_in_background(trace(), **options)
        run = self._programs[name]
        return lambda *args, floats=None: run(*args, floats or self.floats)

    def evaluator(self, *, jacobian: bool = True) -> Evaluate:
        """A compiled function from a position to its `Point`, in NumPy."""
        find = self.finder(jacobian=jacobian)
        return lambda position, near=None: find(position, near)[0]

    def finder(self, *, jacobian: bool = True) -> Callable[..., tuple[Point, Any]]:
        """The same, with the detached `Conditional` too if the model `lends` its searches."""
        first = 1 + self.layout.size
        last = first + len(self.guards)
        # One array costs less to pass than two, and a third as much to fetch as three.
        weighted = jax.ShapeDtypeStruct((first,), np.float64)
        run = self.program("gradient", lambda: jax.jit(self._packed).trace(weighted, self.floats))

        def find(position: np.ndarray, near: Point | None = None) -> tuple[Point, Any]:
            floats = None if near is None or near.inner is None else [*self.data.floats, near.inner]
            packed, lent = run(np.concatenate([position, [float(jacobian)]]), floats=floats)
            packed = np.asarray(packed)
            failures = packed[first:last].astype(int)
            inner = packed[last:] if len(packed) > last else None
            return Point(position, packed[0], packed[1:first], failures, inner), lent

        return find

    def draw_prior(self, key: np.ndarray) -> np.ndarray:
        """An unconstrained position drawn from the prior."""
        return np.asarray(self._prior(key)[0])

    def unconstrain(self, values: Mapping[str, Any]) -> np.ndarray:
        """The position of some sites' values, which is NaN in the entries of the others."""
        shapes = {name: self.layout.sites[name].shape for name in self.layout.shapes}
        given = {}
        for name, value in values.items():
            if name not in shapes:
                raise ValueError(f"`init` names '{name}', but the unknowns are {list(shapes)}.")
            try:
                given[name] = np.broadcast_to(np.asarray(value, float), shapes[name])
            except ValueError:
                raise ValueError(f"`init` must give '{name}' the shape {shapes[name]}.") from None

        def free(given: dict, floats: list) -> dict:
            model = handlers.substitute(self.bound(floats), data=given)
            return runs.draw_prior(model, jax.random.key(0), is_marginal=True)[1].free

        run = self.program(
            ("unconstrain", *given), lambda: jax.jit(free).trace(given, self.floats), quick=True
        )
        position, entries, drawn = (
            np.full(self.layout.size, np.nan),
            self.layout.entries(),
            run(given),
        )
        for name in given:
            position[entries[name]] = drawn[name]
            if not np.isfinite(position[entries[name]]).all():
                raise ValueError(f"`init` gives '{name}' a value that is not inside its support.")
        return position

    def locations_and_scales(self, key: np.ndarray) -> dict[str, np.ndarray]:
        """Of the priors that have them, given the draw of the other unknowns for `key`."""
        return {name: np.asarray(pair) for name, pair in self._prior(key)[1].items()}

    def observed(self) -> dict[str, np.ndarray]:
        values = self._prior(np.zeros(KEY.shape, KEY.dtype))[2]
        return {name: np.array(values[name]) for name in self.whole.names("observed")}

    def failures(self, score: runs.Score) -> Int[Array, " guards"]:
        return bit_masks(score.statuses.get(name, 0) for name in self.guards)

    def _trace_prior(self, data: Data) -> jax.stages.Traced:
        def prior(key: Array, floats: list) -> tuple[Array, dict, dict]:
            key = jax.random.wrap_key_data(key, impl="threefry2x32")
            self.whole, whole = self.layout, drawn = runs.draw_prior(self.original(floats), key)
            if self.marginal:
                self.layout, drawn = runs.draw_prior(self.bound(floats), key, is_marginal=True)
            position = jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, drawn.free.values())])
            return position, drawn.locations_and_scales, whole.observed

        self.data, self.floats = data, data.floats
        if self.marginal:  # NaN stands for the marginal model's own start.
            self.floats = [*self.floats, np.full(self.marginal.structure.size, np.nan)]
        return jax.jit(prior).trace(KEY, self.floats)

    def _score(self, position: Array, floats: list) -> runs.Score:
        score = runs.score(self.bound(floats), self.layout.unflatten(position))
        return score if self.marginal else score._replace(conditional=None)

    def _found(self, position: Array, floats: list, jacobian: Array) -> tuple[Point, Any]:
        def log_density(position: Array) -> tuple[Array, runs.Score]:
            score = self.score(position, floats)
            return score.log_joint + jacobian * score.log_jacobian, score

        (value, score), gradient = jax.value_and_grad(log_density, has_aux=True)(position)
        conditional = score.conditional
        inner = None if conditional is None else conditional.mode
        point = masked(Point(position, value, gradient, self.failures(score), inner))
        return point, conditional.detached() if conditional and self.lends else None

    def _packed(self, weighted: Array, floats: list) -> tuple[Array, Any]:
        """`weighted` is a position, and then the weight of the Jacobian."""
        point, lent = self.found(weighted[:-1], floats, weighted[-1])
        return jnp.hstack(jax.tree.leaves(point[1:])), lent


def masked(point: Point) -> Point:
    """The point with no density and no gradient, if anything about it failed."""
    good = jnp.isfinite(point.log_density + jnp.sum(point.gradient)) & jnp.all(point.failures == 0)
    return point._replace(
        log_density=jnp.where(good, point.log_density, -jnp.inf),
        gradient=jnp.where(good, point.gradient, 0.0),
    )


def random_keys(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.integers(2**32, size=(count, *KEY.shape), dtype=KEY.dtype)
