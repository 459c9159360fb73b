"""Finding a model's random effects: the unknowns whose scale is itself unknown."""

import itertools
from typing import NamedTuple

import numpy as np

from numpyro_ode.infer.density import Density, Evaluate, random_keys

_PRIOR_DRAWS = 16
_MOST_PARENTS = 48
_FEWEST_MEMBERS = 3
_NUDGE = 0.05


class Effects(NamedTuple):
    """Random effects, in the two forms in which people write them.

    A `centred` site has a prior whose scale depends on other unknowns. The `scaled` entries of a
    position have a fixed prior of scale `spread` about zero, and reach the rest of the model only
    as their product with `exp(power * position[parent])`.
    """

    centred: tuple[str, ...] = ()
    scaled: np.ndarray = np.zeros(0, int)
    parent: np.ndarray = np.zeros(0, int)
    power: np.ndarray = np.zeros(0)
    spread: np.ndarray = np.zeros(0)

    @property
    def key(self) -> tuple:
        return (self.centred, *(array.tobytes() for array in self[1:]))


def read_priors(density: Density) -> tuple[Effects, dict[str, np.ndarray]]:
    """The centred effects, and the prior scales of the sites that may hold scaled ones."""
    drawn = [
        density.locations_and_scales(key)
        for key in random_keys(np.random.default_rng(0), _PRIOR_DRAWS)
    ]
    centred, candidates = [], {}
    for name in density.layout.shapes:
        if name in drawn[0]:
            locations, scales = np.stack([draw[name] for draw in drawn], axis=1)
            if np.any(scales != scales[0]):
                centred.append(name)
            elif scales[0].size >= _FEWEST_MEMBERS and not locations.any():
                candidates[name] = scales[0].ravel()
    return Effects(tuple(centred)), candidates


def with_scaled(
    effects: Effects,
    candidates: dict[str, np.ndarray],
    density: Density,
    evaluate: Evaluate,
    position: np.ndarray,
) -> Effects:
    """Add those candidates that the model only ever multiplies by an unknown scale.

    Where such effects are zero, their scale changes nothing but their own gradient, which it
    multiplies. That finds the members of each scale at one evaluation, and a second confirms them.
    """
    entries = {name: a.ravel() for name, a in density.layout.entries().items()}
    by_size = sorted(entries, key=lambda name: entries[name].size)
    children, parents = set(effects.centred), set()
    found = []
    for name in reversed([name for name in by_size if name in candidates]):
        if name in parents:
            continue
        rows, spread = entries[name], candidates[name]
        free = np.ones(len(rows), bool)
        at_zero = _changed(position, rows, 0.0)
        before = evaluate(at_zero).gradient[rows]
        others = ((n, k) for n in by_size if n not in {name, *children} for k in entries[n])
        for site, parent in itertools.islice(others, _MOST_PARENTS):
            after = evaluate(_changed(at_zero, parent, position[parent] + _NUDGE)).gradient[rows]
            with np.errstate(all="ignore"):
                powers = np.log(after / before) / _NUDGE
            # A standard deviation, a variance or a precision, on a scale near its logarithm.
            likely = free & (np.abs(powers) > 0.3) & (np.abs(powers) < 1.1)
            if likely.sum() < _FEWEST_MEMBERS:
                continue
            power = np.quantile(powers[likely], 0.5, method="lower")
            members = likely & (np.abs(powers - power) < 1e-4)
            chosen = rows[members], spread[members]
            if members.sum() >= _FEWEST_MEMBERS and _trades_off(
                evaluate, at_zero, *chosen, parent, power
            ):
                power = np.sign(power) * (1.0 if abs(power) > 0.55 else 0.5)
                found.append(np.broadcast_arrays(chosen[0], parent, power, chosen[1]))
                free &= ~members
                children.add(name)
                parents.add(site)
    if not found:
        return effects
    return Effects(effects.centred, *map(np.concatenate, zip(*found, strict=True)))


def _trades_off(
    evaluate: Evaluate,
    position: np.ndarray,
    rows: np.ndarray,
    spread: np.ndarray,
    parent: int,
    power: float,
) -> bool:
    """Whether the likelihood is unmoved when the scale grows and the effects shrink to match."""
    values = 0.1 * spread * np.random.default_rng(0).uniform(-1, 1, len(rows))
    pulls = []
    for nudge in (0.0, _NUDGE):
        shrunk = values / np.exp(power * nudge)
        point = evaluate(
            _changed(_changed(position, parent, position[parent] + nudge), rows, shrunk)
        )
        if not np.isfinite(point.log_density):
            return False
        pulls.append(shrunk * (point.gradient[rows] + shrunk / spread**2))  # Less a normal prior's.
    return bool(np.linalg.norm(pulls[1] - pulls[0]) < 1e-3 * np.linalg.norm(pulls[0]))


def _changed(
    position: np.ndarray, rows: np.ndarray | int, values: np.ndarray | float
) -> np.ndarray:
    position = position.copy()
    position[rows] = values
    return position
