"""A model with its data, as a log density over one flat, unconstrained vector."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpyro import handlers

from numpyro_ode.infer import runs
from numpyro_ode.infer.data import Data
from numpyro_ode.infer.layout import Layout, in_words
from numpyro_ode.infer.programs import compile_in_background, fingerprint
from numpyro_ode.infer.warn import warn

_MODELS_KEPT = 8
_programs: OrderedDict[tuple, tuple[Any, dict]] = OrderedDict()

# The shape of a key's data, which NumPy can make with no compilation.
KEY = jax.ShapeDtypeStruct((2,), np.uint32)


class Point(NamedTuple):
    """The density at a position: minus infinity, with no gradient, where anything failed.

    `failures` has an entry for each guard, in which bit `status` is set if that status occurred.
    """

    position: Float[Any, " size"]
    log_density: Float[Any, ""]
    gradient: Float[Any, " size"]
    failures: Int[Any, " guards"]


class Evaluate(Protocol):
    """The density at a position. A point `near` it gives an inner search a better start."""

    def __call__(self, position: np.ndarray, near: Point | None = None, /) -> Point: ...


class Density:
    """The posterior of `model` given `data`. Make and use it under `jax.enable_x64`.

    The model is traced afresh for every fit, since it may read variables that have changed.
    Compiled programs are used again if that trace is the same.
    """

    layout: Layout

    def __init__(self, model: Callable, data: Any) -> None:
        if not callable(model):
            raise TypeError(f"`model` must be a function, but it is a {type(model).__name__}.")
        self.model = model
        try:
            prior = self._trace_prior(Data(model, data))
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            # The model hands float data to NumPy or Python, as NumPyro's own `MCMC` allows.
            prior = self._trace_prior(Data(model, data, traced=False))
        if not self.layout.size:
            raise ValueError("The model has no unknowns: every `sample` site in it is observed.")
        if params := self.layout.names("param"):
            warn(
                f"`numpyro.param` sites stay at their initial values: {in_words(params)}. To "
                "estimate one, sample it from a prior, which may be `ImproperUniform`."
            )
        self.fingerprint = (repr(self.layout), fingerprint(prior.jaxpr))
        self._programs = _programs_of(model, self.fingerprint)
        self.guards = self.layout.names("guard")
        self.position = jax.ShapeDtypeStruct((self.layout.size,), np.float64)
        self.score = jax.jit(self._score)
        self.point = jax.jit(self._point)
        self._prior = self.program("prior", lambda: prior, quick=True)

    def bound(self, floats: list) -> Callable[[], Any]:
        """The model with its arguments, given the traced stand-ins for `self.floats`."""
        return functools.partial(self.model, **self.data.arguments(floats))

    def program(self, name: Any, trace: Callable[[], Any], *, quick: bool = False) -> Callable:
        """The compiled program `name`, bound to `floats`, which are its last argument.

        `quick` is for a program that runs for less time than it would take to optimise.
        """
        if name not in self._programs:
            options = {"xla_backend_optimization_level": 0} if quick else {}
            self._programs[name] = compile_in_background(trace(), **options)
        run = self._programs[name]
        return lambda *args: run(*args, self.floats)

    def evaluator(self, *, jacobian: bool = True) -> Evaluate:
        """A compiled function from a position to its `Point`, in NumPy."""
        run = self.program(
            ("gradient", jacobian),
            lambda: jax.jit(self._packed, static_argnums=0).trace(
                jacobian, self.position, self.floats
            ),
        )
        size = self.layout.size

        def evaluate(position: np.ndarray, near: Point | None = None) -> Point:
            packed = np.asarray(run(position))
            return Point(position, packed[0], packed[1 : size + 1], packed[size + 1 :].astype(int))

        return evaluate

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
            return runs.draw_prior(model, jax.random.key(0))[1].free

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
        return {name: np.array(values[name]) for name in self.layout.names("observed")}

    def failures(self, score: runs.Score) -> Int[Array, " guards"]:
        """The statuses of each guard as one bit mask, as in `Point`."""
        masks = [jnp.ravel((1 << score.statuses[name]) & ~1) for name in self.guards]
        return jnp.array([jnp.bitwise_or.reduce(mask) for mask in masks], jnp.int32)

    def _trace_prior(self, data: Data) -> jax.stages.Traced:
        def prior(key: Array, floats: list) -> tuple[Array, dict, dict]:
            key = jax.random.wrap_key_data(key, impl="threefry2x32")
            self.layout, drawn = runs.draw_prior(self.bound(floats), key)
            return jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, drawn.free.values())]), *drawn[1:]

        self.data, self.floats = data, data.floats
        return jax.jit(prior).trace(KEY, self.floats)

    def _score(self, position: Array, floats: list) -> runs.Score:
        return runs.score(self.bound(floats), self.layout.unflatten(position))

    def _point(self, position: Array, floats: list, jacobian: float = 1.0) -> Point:
        def log_density(position: Array) -> tuple[Array, Array]:
            score = self.score(position, floats)
            return score.log_joint + jacobian * score.log_jacobian, self.failures(score)

        (value, failures), gradient = jax.value_and_grad(log_density, has_aux=True)(position)
        return masked(Point(position, value, gradient, failures))

    def _packed(self, jacobian: bool, position: Array, floats: list) -> Array:
        point = self.point(position, floats) if jacobian else self.point(position, floats, 0.0)
        return jnp.hstack(point[1:])  # Fetching one array costs a third as much as three.


def masked(point: Point) -> Point:
    """The point with no density and no gradient, if anything about it failed."""
    good = jnp.isfinite(point.log_density + jnp.sum(point.gradient)) & jnp.all(point.failures == 0)
    return point._replace(
        log_density=jnp.where(good, point.log_density, -jnp.inf),
        gradient=jnp.where(good, point.gradient, 0.0),
    )


def _programs_of(model: Callable, trace: tuple) -> dict:
    # Models with equal traces can differ in their derivative rules, so identity counts as well.
    function = getattr(model, "__func__", model)
    key = (id(function), *trace)
    _programs[key] = _programs.pop(key, (function, {}))  # Holding the model keeps its id its own.
    while len(_programs) > _MODELS_KEPT:
        _programs.popitem(last=False)
    return _programs[key][1]


def random_keys(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.integers(2**32, size=(count, *KEY.shape), dtype=KEY.dtype)
