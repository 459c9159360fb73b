"""Mixtures of skewed distributions: one mixture for each latent, with a component for each node."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import ndtr, ndtri

type Table = Float[np.ndarray, "nodes latents"]

_MOST_SKEWNESS = 1.5
_TOLERANCE = 1e-2  # In sds, on a Newton step that is then taken.


class Mixture(NamedTuple):
    """Each component is a shifted log-normal, whose distribution function is cheap."""

    weights: Float[np.ndarray, " nodes"]
    means: Table
    sds: Table
    skewnesses: Table

    def at(self, z: float | np.ndarray) -> Table:
        """Each component's quantile at the level of the standard normal value `z`."""
        q, a = self._shape()
        return self.means + self.sds * np.expm1(a * z - a**2 / 2) / q

    def pooled(self) -> "Mixture":
        """One component with the first three moments of them all."""
        mean = self.weights @ self.means
        gaps, variances = self.means - mean, self.sds**2
        sd = np.sqrt(self.weights @ (variances + gaps**2)) + 1e-100
        third = self.weights @ (
            gaps * (gaps**2 + 3 * variances) + self.skewnesses * variances * self.sds
        )
        return Mixture(np.ones(1), mean[None], sd[None], (third / sd**3)[None])

    def smoothed(self, least: float) -> "Mixture":
        """The same moments, with at least this share of each variance within the components.

        A latent that the hyperparameters nearly fix would otherwise be a row of spikes.
        """
        whole = self.pooled()
        gaps = self.means - whole.means
        between = self.weights @ gaps**2
        moved = np.maximum(between - (1 - least) * whole.sds**2, 0)
        means = whole.means + gaps * np.sqrt(1 - moved / (between + 1e-300))
        sds = np.sqrt(self.sds**2 + moved) + 1e-100
        mixture = Mixture(self.weights, means, sds, self.skewnesses * (self.sds / sds) ** 3)
        lost = (whole.skewnesses - mixture.pooled().skewnesses) * whole.sds**3
        return mixture._replace(skewnesses=mixture.skewnesses + lost / (self.weights @ sds**3))

    def quantile(self, level: float) -> Float[np.ndarray, " latents"]:
        """Newton's method on the probit scale, with bisection where it leaves the bracket."""
        target, whole, (q, a) = ndtri(level), self.pooled(), self._shape()
        own = self.at(target)
        low, high = own.min(axis=0), own.max(axis=0)
        x, open_ = np.clip(whole.at(target)[0], low, high), np.flatnonzero(high > low)
        for _ in range(100):
            if not len(open_):
                break
            means, sds, qs, bs = (part[:, open_] for part in (self.means, self.sds, q, a))
            ratio = np.maximum(1 + qs * (x[open_] - means) / sds, 1e-100)
            z = np.log(ratio) / bs + bs / 2
            probit = ndtri(self.weights @ ndtr(z))
            slope = self.weights @ (np.exp(-(z**2) / 2) * qs / (bs * sds * ratio))
            with np.errstate(all="ignore"):
                step = (target - probit) * np.exp(-(probit**2) / 2) / slope
            low[open_] = np.where(probit < target, x[open_], low[open_])
            high[open_] = np.where(probit < target, high[open_], x[open_])
            ahead = x[open_] + step
            is_inside = (ahead >= low[open_]) & (ahead <= high[open_])
            x[open_] = np.where(is_inside, ahead, (low[open_] + high[open_]) / 2)
            # In a gap between components the level is nearly right, yet the step may cross one.
            is_short = np.abs(step) * (self.weights @ (1 / sds)) < 5 * _TOLERANCE
            open_ = open_[~(is_inside & is_short & (np.abs(probit - target) < _TOLERANCE))]
        return x

    def _shape(self) -> tuple[Table, Table]:
        """q and a of (exp(a z - a^2 / 2) - 1) / q, which has the skewness q^3 + 3 q."""
        skewnesses = np.clip(self.skewnesses, -_MOST_SKEWNESS, _MOST_SKEWNESS)
        q = 2 * np.sinh(np.arcsinh(skewnesses / 2) / 3)
        q = np.where(np.abs(q) < 1e-6, 1e-6, q)
        return q, np.sign(q) * np.sqrt(np.log1p(q**2))
