"""Points to start from, and the reason why there are none."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from numpyro_ode.infer import runs
from numpyro_ode.infer.density import Density, Evaluate, Point, random_keys
from numpyro_ode.infer.failures import causes
from numpyro_ode.infer.workers import on_all_hosts, require_same
from numpyro_ode.sites.failure import guarded_name
from numpyro_ode.status import Status
from numpyro_ode.words import describe, in_words

_PRIOR_DRAWS = 64
_ATTEMPTS = 8


class Starts(NamedTuple):
    """Positions with a density, best first, and a rough scale for each coordinate."""

    points: list[Point]
    scale: np.ndarray


@dataclass(frozen=True)
class Space:
    """Where a search moves: by default, among the density's own positions."""

    density: Density

    def whiten(self, position: np.ndarray) -> np.ndarray:
        """From one of the density's positions to one in this space."""
        return position

    def place(self, whitened: np.ndarray) -> np.ndarray:
        """And back."""
        return whitened


def find_starts(
    space: Space,
    evaluate: Evaluate,
    count: int,
    init: Mapping[str, Any] | None,
    rng: np.random.Generator,
) -> Starts:
    """The best `count` of several times as many candidates, or as many as have a density.

    Candidates come from the prior, so they follow the user's units. A vague prior's draws are
    absurd, so some are pulled towards its median, and some lie in (-2, 2) as in Stan. The
    first start has the values of `init`, if there are any.
    """
    # Hosts share the work from here on.
    density = space.density
    require_same([*density.fingerprint, *density.data.floats], "another model or other data")
    points: list[Point] = []
    first: list[Point] = []
    for attempt in range(_ATTEMPTS):
        drawn = map(density.draw_prior, random_keys(rng, _PRIOR_DRAWS))
        draws = np.array(list(map(space.whiten, drawn)))
        box = rng.uniform(-2, 2, draws.shape)
        draws = np.where(np.isfinite(draws), draws, box)
        low, centre, high = np.quantile(draws, [0.16, 0.5, 0.84], axis=0)
        spread = np.where(high > low, (high - low) / 2, 1.0)
        near = centre + box * np.minimum(spread, 1.0) / 2**attempt
        if init and not first:
            given = density.unconstrain(init)
            position = np.where(np.isnan(given), space.place(centre), given)
            first = [evaluate(space.whiten(position))]
            if not np.isfinite(first[0].log_density):
                _explain(space, first, "The model has no density at `init`.")
        wanted = count - len(first)
        families = [draws, (draws + centre) / 2, near, draws[::-1], rng.permuted(box) / 2**attempt]
        candidates = [families[i % 5][i // 5 % _PRIOR_DRAWS] for i in range(4 * wanted)]
        tried = on_all_hosts(evaluate, candidates)
        points += [point for point in tried if np.isfinite(point.log_density)]
        for point in tried:
            for status in causes(point.failures):
                # Times may depend on the unknowns, and then only some positions are at fault.
                if status.is_mistake and not (points and status is Status.BAD_TIMES):
                    _explain(space, [point])
        if len(points) >= wanted:
            break
    if not first + points:
        _explain(space, tried)
    points = first + sorted(points, key=lambda point: -point.log_density)
    # A vague prior says little about scale, and a step of its size would overflow.
    size = np.median(np.abs([point.position for point in points[:count]]), axis=0)
    return Starts(points[:count], np.minimum(spread, np.maximum(size, 1.0)))


def count_starts(density: Density, starts: int | None) -> int:
    """The default is lower where each evaluation holds a search of its own."""
    return starts or (8 if density.marginal else 16)


def _explain(
    space: Space,
    failed: list[Point],
    opening: str = "No starting point has a finite density.",
) -> NoReturn:
    """Raise the most common reason why these points have no density."""
    commonest = Counter(tuple(point.failures) for point in failed).most_common(1)[0][0]
    position = next(point.position for point in failed if tuple(point.failures) == commonest)
    density, position = space.density, space.place(position)
    # With concrete values, sites and distributions raise their own precise errors.
    score = runs.score(density.bound(density.floats), density.layout.unflatten(position))
    for name in density.guards:
        statuses = np.asarray(score.statuses[name])
        if statuses.any():
            status = Status(statuses[statuses != 0].flat[0])
            where = f" for subject {_indices(statuses == status)}" if statuses.ndim else ""
            if density.marginal and name == density.marginal.guard:
                where = f" for {density.marginal.describe(statuses == status)}"
            raise ValueError(
                f"{'' if status.is_mistake else opening} Site '{guarded_name(name)}' "
                f"failed{where} with {status.name}. {status.advice}".strip()
            )
    observed = density.observed()
    for name, log_prob in score.log_probs.items():
        if (bad := ~np.isfinite(np.asarray(log_prob))).any():
            if name in observed and np.isnan(observed[name]).any():
                raise ValueError(
                    f"{opening} The data of site '{name}' contain NaN. Drop the missing entries, "
                    "or leave them out with `numpyro.handlers.mask`."
                )
            entries = describe({name: bad})
            raise ValueError(
                f"{opening} The log probability of {entries} is {np.asarray(log_prob)[bad][0]}. "
                "Check that the values lie in the distribution's support, and that its "
                "parameters are valid."
            )
    gradient = jax.jit(jax.grad(lambda x, floats: density.score(x, floats).log_joint))
    bad = ~np.isfinite(gradient(position, density.floats))
    raise ValueError(
        "No starting point has a finite gradient. It is NaN or infinite in "
        f"{density.layout.describe(bad) or 'the unknowns'}. Look for a root or logarithm at zero, "
        "or a NaN in the unused branch of a `jnp.where`."
    )


def _indices(chosen: np.ndarray) -> str:
    return in_words(", ".join(map(str, index)) for index in np.argwhere(chosen))
