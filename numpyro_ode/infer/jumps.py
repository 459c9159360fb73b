"""The check, before a fit, for a jump in `rhs` that differentiation cannot see.

Where such a jump moves with a parameter, the density has a slope that its gradient lacks. Only a
model whose `rhs` has a suspicious operation is examined.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from numpyro_ode.infer import runs
from numpyro_ode.infer.density import Density, Evaluate
from numpyro_ode.infer.starts import Space, find_starts
from numpyro_ode.infer.workers import in_threads
from numpyro_ode.ode.tightening import tightened
from numpyro_ode.recent import Recent
from numpyro_ode.sites.odeint import watching_for_jumps
from numpyro_ode.words import in_words

_POINTS = 4
# In units of each unknown's scale.
_STEPS = 0.2 / 3.0 ** np.arange(8)
_AGREEMENT = 0.01
_suspects: Recent[list[str]] = Recent(64)


def check_jumps(density: Density, init: Mapping[str, Any] | None) -> None:
    """Raise if the gradient misses the effect of any unknown on the time of a jump."""
    if not (sites := _suspects.get(density.fingerprint, lambda: _suspect_sites(density))):
        return
    if density.marginal:  # A wrong gradient would already derail the search for the latents.
        density = Density(density.model, density.data.arguments())
    evaluate, rng = density.evaluator(), np.random.default_rng(0)
    points, scale = find_starts(Space(density), evaluate, _POINTS, init, rng)
    lines = []
    for point, (name, entries) in itertools.product(points, density.layout.entries().items()):
        direction = np.zeros(len(scale))
        direction[entries] = rng.uniform(0.5, 1, entries.shape) * rng.choice([-1, 1], entries.shape)
        # A given start may lie on a kink, where one side's gradient is as good as the other's.
        centre = point.position + 0.03 * scale * rng.uniform(-1, 1, len(scale))
        lines.append((name, centre, direction * scale))

    def failing(evaluate: Evaluate, is_bad: Callable, lines: list[tuple]) -> list[tuple]:
        flags = in_threads(lambda line: is_bad(_gaps(evaluate, *line[1:])), lines)
        return list(itertools.compress(lines, flags))

    if lines := failing(evaluate, _lingers, lines):
        # That may be the solver's own error, which is for `check` to judge.
        with tightened():
            evaluate = Density(density.model, density.data.arguments()).evaluator()
        lines = failing(evaluate, _stays, lines)
    if names := list(dict.fromkeys(repr(line[0]) for line in lines)):
        raise ValueError(
            f"The gradient misses part of the effect of {in_words(names)}. The `rhs` of "
            f"{in_words(map(repr, sites))} seems to jump at a time that depends on "
            f"{'it' if len(names) == 1 else 'them'}, which differentiation cannot see. Pass "
            "those times to `odeint` as `breaks=`, computed from the parameters. If the state "
            "triggers the jump, make it a smooth step, such as "
            "`jax.nn.sigmoid((y - level) / width)`."
        )


def _suspect_sites(density: Density) -> list[str]:
    if not density.whole.names("guard"):
        return []

    def run(floats: list) -> None:
        runs.draw_prior(density.original(floats), jax.random.key(0), is_marginal=True)

    with watching_for_jumps() as sites:
        jax.eval_shape(run, density.floats)
    return list(dict.fromkeys(sites))


def _gaps(evaluate: Evaluate, centre: np.ndarray, direction: np.ndarray) -> list[float]:
    """The density's mean slope less the gradient's, over ever shorter steps, until they agree."""
    middle, gaps = evaluate(centre), []
    for step in _STEPS:
        behind, ahead = (evaluate(centre + side * step * direction) for side in (-1, 1))
        if not np.isfinite(behind.log_density + middle.log_density + ahead.log_density):
            continue
        slopes = np.array([point.gradient @ direction for point in (behind, middle, ahead)])
        gap = (ahead.log_density - behind.log_density) / (2 * step) - slopes @ [1, 4, 1] / 6
        # The root of the curvature is a typical slope, even at a mode.
        if abs(gap) <= _AGREEMENT * (abs(slopes[1]) + np.sqrt(np.ptp(slopes) / (2 * step))):
            break
        gaps.append(gap)
    return gaps


def _lingers(gaps: list[float]) -> bool:
    """Simpson's error fades as the step shrinks, even across a kink."""
    return any(abs(b) > abs(a) / 2 for a, b in itertools.pairwise(gaps))


def _stays(gaps: list[float]) -> bool:
    """Noise grows as the step shrinks. Only a missing slope stays the same."""
    alike = [abs(a - b) < 0.25 * abs(a) for a, b in itertools.pairwise(gaps)]
    return any(map(all, itertools.pairwise(alike)))
