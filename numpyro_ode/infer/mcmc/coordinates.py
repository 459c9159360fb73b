"""Coordinates in which random effects are whitened, so that no model needs non-centring by hand.

The rest of the model acts on each effect roughly as one Gaussian observation would. Given that
pseudo-observation and the effect's prior, the effect is Gaussian, with a mean and a scale that
depend on the other unknowns. The sampler moves the standardised residual. With no information this
is the non-centred form, and with much it is the centred one. Any pseudo-observations give an exact
change of variables: poor ones only cost time.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from numpyro_ode.infer import runs
from numpyro_ode.infer.density import Density, Evaluate, Point, masked
from numpyro_ode.infer.mcmc.effects import Effects
from numpyro_ode.infer.starts import Space


class Prior(NamedTuple):
    """Of each effect, given the other unknowns. The model goes on with `gain` times the effect."""

    location: Float[Any, "... effects"]
    scale: Float[Any, "... effects"]
    gain: Float[Any, "... effects"]


class Pseudo(NamedTuple):
    """The log likelihood `pull * v - precision * v**2 / 2` of each `v = gain * effect`."""

    precision: Float[Any, " effects"]
    pull: Float[Any, " effects"]

    def posterior(self, prior: Prior) -> tuple[Any, Any]:
        """The mean and standard deviation of each effect."""
        location, scale, gain = prior
        sd = scale / (1 + self.precision * (gain * scale) ** 2) ** 0.5
        return location + sd**2 * gain * (self.pull - self.precision * gain * location), sd


@dataclasses.dataclass(frozen=True)
class Coordinates(Space):
    """A map from the sampler's *whitened* positions to the density's own, at `pseudo`."""

    effects: Effects
    pseudo: Pseudo

    @classmethod
    def non_centred(cls, density: Density, effects: Effects) -> "Coordinates":
        entries = density.layout.entries()
        count = len(effects.scaled) + sum(entries[name].size for name in effects.centred)
        return cls(density, effects, Pseudo(np.zeros(count), np.zeros(count)))

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """Where the effects lie in a position."""
        entries = self.density.layout.entries()
        return np.hstack([self.effects.scaled, *(entries[n].ravel() for n in self.effects.centred)])

    def traced(self) -> tuple[Callable, Callable]:
        """`place(whitened, pseudo, floats)` and `point(whitened, pseudo, floats)`, to trace."""
        place = jax.jit(functools.partial(self._walk, whitened=True))

        def point(whitened: Array, pseudo: Pseudo, floats: list) -> Point:
            if not len(self.rows):
                return self.density.point(whitened, floats)
            (position, volume), pull = jax.vjp(lambda w: place(w, pseudo, floats)[:2], whitened)
            point = self.density.point(position, floats)
            (gradient,) = pull((point.gradient, jnp.ones(())))
            return masked(Point(whitened, point.log_density + volume, gradient, point.failures))

        return lambda w, *args: place(w, *args)[0] if len(self.rows) else w, point

    def place(self, whitened: np.ndarray) -> np.ndarray:
        return self._pull(whitened, whitened)[0] if len(self.rows) else whitened

    def whiten(self, position: np.ndarray) -> np.ndarray:
        if not len(self.rows):
            return position
        whitened = position.copy()
        with np.errstate(all="ignore"):
            mean, sd = self.pseudo.posterior(Prior(*self._prior(position)))
            whitened[self.rows] = (position[self.rows] - mean) / sd
        return whitened

    def evaluator(self, *, jacobian: bool = True) -> Evaluate:
        """`Density.evaluator` for whitened positions, with no second compilation of the model."""
        evaluate = self.density.evaluator(jacobian=jacobian)

        def evaluate_whitened(whitened: np.ndarray, near: Point | None = None) -> Point:
            point = evaluate(self.place(whitened), near)
            _, gradient, volume = self._pull(whitened, point.gradient)
            if np.isfinite(point.log_density + volume[0] + gradient.sum()):
                return Point(whitened, point.log_density + volume[0], gradient, *point[3:])
            return Point(whitened, -np.inf, np.zeros_like(whitened), point.failures)

        return evaluate_whitened if len(self.rows) else evaluate

    def refitted(self, positions: np.ndarray, gradients: np.ndarray) -> "Coordinates":
        """The coordinates in which these draws' effects have mean zero and variance one.

        The `positions` are the density's own, and the `gradients` are in these coordinates. Both
        lead with an axis of chains, and variances are taken within chains, less what the other
        unknowns explain linearly, which the metric takes care of.
        """
        priors = np.array([[self._prior(position) for position in chain] for chain in positions])
        prior = location, scale, gain = Prior(*np.moveaxis(priors, 2, 0))
        effects = positions[..., self.rows]
        seen = gain * effects
        centre = seen.mean(axis=(0, 1))

        def deviations(values: np.ndarray) -> np.ndarray:
            return np.concatenate(values - values.mean(axis=1, keepdims=True))

        others = deviations(np.delete(positions, self.rows, axis=-1))
        basis = np.linalg.qr(others[:, : len(others) // 8])[0]

        def spread(values: np.ndarray) -> np.ndarray:
            values = deviations(values)
            unexplained = values - basis @ (basis.T @ values)
            return np.sqrt(np.sum(unexplained**2, axis=0) / (len(values) - basis.shape[1]))

        def fit(precision: np.ndarray) -> tuple[Pseudo, np.ndarray]:
            mean, sd = Pseudo(precision, precision * centre).posterior(prior)
            residual, lever = (effects - mean) / sd, sd * gain
            # A pseudo-observation far from every draw would extrapolate wildly to larger scales.
            limit = 3 * np.sqrt(precision)
            extra = np.clip(residual.sum(axis=(0, 1)) / lever.sum(axis=(0, 1)), -limit, limit)
            return Pseudo(precision, precision * centre + extra), spread(residual - extra * lever)

        with np.errstate(all="ignore"):
            # Where the data say little, a variance is too noisy to show it, but the likelihood's
            # gradient is small and bounds the precision.
            slope = gradients[..., self.rows] / self.pseudo.posterior(prior)[1]
            high = spread((slope + (effects - location) / scale**2) / gain) / spread(seen)
            high = np.fmin(high, 1 / spread(seen) ** 2)
            low = high / 1024
            for _ in range(7):
                middle = np.sqrt(low * high)
                too_wide = fit(middle)[1] > 1
                low, high = np.where(too_wide, low, middle), np.where(too_wide, middle, high)
            fitted = fit(high)[0]
        usable = np.isfinite(fitted).all(axis=0)
        return dataclasses.replace(self, pseudo=Pseudo(*np.where(usable, fitted, self.pseudo)))

    def _pull(self, whitened: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Rows of the position, the gradient in these coordinates, and the log Jacobian."""
        return np.asarray(self._programs[0](whitened, gradient, self.pseudo))

    def _prior(self, position: np.ndarray) -> np.ndarray:
        return np.asarray(self._programs[1](position))

    @functools.cached_property
    def _programs(self) -> tuple[Callable, Callable]:
        def pull(whitened: Array, gradient: Array, pseudo: Pseudo, floats: list) -> Array:
            (position, volume), pull = jax.vjp(
                lambda w: self._walk(w, pseudo, floats, whitened=True)[:2], whitened
            )
            rows = position, *pull((gradient, jnp.ones(()))), volume
            return jnp.stack(jnp.broadcast_arrays(*rows))

        def prior(position: Array, floats: list) -> Array:
            return jnp.stack(self._walk(position, self.pseudo, floats, whitened=False)[2])

        density, position, floats = self.density, self.density.position, self.density.floats
        return (
            density.program(
                ("pull", self.effects.key),
                lambda: jax.jit(pull).trace(position, position, self.pseudo, floats),
                quick=True,
            ),
            density.program(
                ("effects", self.effects.key),
                lambda: jax.jit(prior).trace(position, floats),
                quick=True,
            ),
        )

    def _walk(
        self, position: Array, pseudo: Pseudo, floats: list, *, whitened: bool
    ) -> tuple[Array, Array, Prior]:
        """The density's own position, the log Jacobian, and the effects' prior.

        Effects are placed in the model's order, since each may enter the prior of the next.
        """
        effects, layout = self.effects, self.density.layout
        priors: list[Prior] = []
        volumes: list[Array] = []

        def place(values: Array, prior: Prior) -> Array:
            start = sum(prior.scale.size for prior in priors)
            part = Pseudo(*(array[start : start + values.size] for array in pseudo))
            mean, sd = part.posterior(prior)
            priors.append(prior)
            volumes.append(jnp.sum(jnp.log(sd)))
            return mean + sd * values if whitened else values

        def place_site(values: Array, location: Array, scale: Array) -> Array:
            prior = Prior(location.ravel(), scale.ravel(), jnp.ones(values.size))
            return place(values.ravel(), prior).reshape(values.shape)

        gain = jnp.exp(effects.power * position[effects.parent])
        scaled = place(position[effects.scaled], Prior(jnp.zeros_like(gain), effects.spread, gain))
        position = position.at[effects.scaled].set(scaled, unique_indices=True)
        if effects.centred:
            model = self.density.bound(floats)
            free = runs.move(model, layout.unflatten(position), effects.centred, place_site)
            position = jnp.concatenate([values.ravel() for values in free.values()])
        return (
            position,
            sum(volumes[1:], volumes[0]),
            jax.tree.map(lambda *parts: jnp.hstack(parts), *priors),
        )
