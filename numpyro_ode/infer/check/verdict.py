"""From the log ratios of an exact density to an approximate one, to a judgement in words."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from numpyro_ode.infer.importance import FEWEST_DRAWS, smoothed_weights

if TYPE_CHECKING:
    import xarray as xr

_TITLES = {
    "solver": "Solver error",
    "laplace": "Laplace error in the marginalised sites",
    "gaussian": "Error of the Gaussian at the mode",
    "all": "All errors together",
}
_REMEDIES = {
    "solver": "Fit again with a smaller `rtol` and `atol`.",
    "laplace": "Use `mcmc` with `exact=True`, or `marginalize` with more `nodes`.",
    "gaussian": "Use `mcmc`.",
    "all": "",
}
_MOST_FAILED = 0.01


class Finding(NamedTuple):
    """How reweighting moves each parameter: in its own sds, and as a factor on its sd."""

    weights: Float[np.ndarray, " draws"]
    pareto_k: float
    shifts: pd.Series
    spreads: pd.Series
    doubt: str
    """Why the weights cannot be trusted, if so. The shifts are then of first order only."""

    @property
    def effective_draws(self) -> float:
        return float(1 / np.sum(self.weights**2))

    def passes(self, tolerance: float) -> bool:
        changes = pd.concat([self.shifts, self.spreads - 1]).abs()
        return not self.doubt and not (changes > tolerance).any()

    def in_words(self, source: str, tolerance: float) -> str:
        facts = [f"Pareto k {self.pareto_k:.2f}"]
        if len(self.shifts):
            name = self.shifts.abs().idxmax()
            shift = f"{'roughly ' * bool(self.doubt)}{self.shifts[name]:+.2f} sd"
            facts.append(f"the largest shift is {shift}, in {name}")
            if not self.doubt and (changes := (self.spreads - 1).abs()).max() > tolerance:
                name = changes.idxmax()
                facts.append(f"the sd of {name} should be {self.spreads[name]:.2f} times as large")
        if self.passes(tolerance):
            return f"{_TITLES[source]}: negligible ({'; '.join(facts)})."
        finding = f"hard to measure, as {self.doubt}" if self.doubt else "too large"
        return f"{_TITLES[source]}: {finding} ({'; '.join(facts)}). {_REMEDIES[source]}".strip()


def assess(log_ratios: np.ndarray, draws: pd.DataFrame, doubt: str = "") -> Finding:
    """Reweight `draws`, which have a column for each parameter."""
    count, good = len(log_ratios), np.isfinite(log_ratios)
    if np.mean(~good) > _MOST_FAILED:
        doubt = f"the exact density could not be found at {np.sum(~good)} of {count} draws"
    if good.sum() < FEWEST_DRAWS:
        nothing = pd.Series(dtype=float)
        return Finding(np.full(count, 1 / count), np.inf, nothing, nothing, doubt)
    smoothed, weights = smoothed_weights(log_ratios[good]), np.zeros(count)
    weights[good] = np.exp(smoothed.log_weights)
    weights /= weights.sum()
    efficiency = 1 / np.sum(weights**2) / count
    # Weights that are all but equal can have a tail of any shape, and it doesn't matter.
    if efficiency < 0.1:
        doubt = doubt or "a few draws take most of the weight"
    elif efficiency < 0.95 and not smoothed.are_reliable:
        doubt = doubt or "the draws may miss a tail"

    draws = draws.loc[:, draws.max() > draws.min()]
    scores = (draws - draws.mean()) / draws.std(ddof=0)
    shifts = weights @ scores
    spreads = np.sqrt(weights @ (scores - shifts) ** 2)
    if doubt:
        # Weights cannot move a mean past the draws, but the slope of their logarithm can.
        shifts = (log_ratios[good] - log_ratios[good].mean()) @ scores[good] / good.sum()
        spreads = spreads * np.nan
    return Finding(weights, smoothed.pareto_k, shifts, spreads, doubt)


@dataclass(frozen=True, repr=False)
class Check:
    """What `check` found. Print it for the verdict."""

    passed: bool
    verdict: str
    summary: pd.DataFrame
    """A row for each source of error: "solver", "laplace", "gaussian", and "all" of them."""
    shifts: pd.DataFrame
    """The exact mean less the fit's, in posterior sds, for each parameter and source of error."""
    corrected: "xr.DataTree | None"
    """Draws from the exact posterior, if there was anything to check and the weights allow it."""

    def __repr__(self) -> str:
        return self.verdict


def conclude(
    findings: dict[str, Finding],
    notes: list[str],
    tolerance: float,
    corrected: "xr.DataTree | None",
) -> Check:
    passed = all(finding.passes(tolerance) for finding in findings.values())
    lines = ["The fit passes." if passed else "The fit does not pass."]
    shown = list(findings)[: 1 if len(findings) == 2 else None]  # Of one source, "all" is the same.
    lines += [findings[source].in_words(source, tolerance) for source in shown] + notes
    if corrected is not None and not passed:
        worth = findings["all"].effective_draws
        lines.append(
            f"`.corrected` has draws without these errors, worth about {worth:.0f} of the fit's."
        )
    elif not passed:
        lines.append("Reweighting cannot correct these draws.")
    rows = {
        source: (
            found.pareto_k,
            found.effective_draws,
            found.shifts.abs().max(),
            found.passes(tolerance),
        )
        for source, found in findings.items()
    }
    columns = ["pareto_k", "effective_draws", "largest_shift", "passed"]
    summary = pd.DataFrame.from_dict(rows, orient="index", columns=columns)
    shifts = {source: finding.shifts for source, finding in findings.items()}
    shifts_table = pd.concat(shifts, axis=1, sort=False) if shifts else pd.DataFrame()
    return Check(passed, "\n".join(lines), summary, shifts_table, corrected)
