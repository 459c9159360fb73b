"""Penalised-complexity priors (Simpson, Rue, Riebler, Martins and Sorbye, 2017).

Each is exponential in the distance d = sqrt(2 KL) from a simpler base model. A statement about
one quantile sets the rate. Their arguments are plain numbers.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logit
from jaxtyping import Array, ArrayLike
from numpyro.distributions import Distribution, Exponential, constraints
from numpyro.distributions.util import validate_sample
from scipy import interpolate, optimize, special

from numpyro_ode.fields.constants import remembered
from numpyro_ode.fields.graph import Laplacian, laplacian_of

# The logits at which the mixing weight's distance is tabulated. R-INLA cuts its prior at the last.
_LOGITS = np.linspace(-10, 12, 45)


def PCScale(upper: float, probability: float) -> Exponential:
    """For a standard deviation, with P(scale > upper) = probability. The base is zero."""
    if not 0 < upper < math.inf:
        raise ValueError(f"`upper` must be positive, but it is {upper!r}.")
    _check_fractions(probability=probability)
    return Exponential(-math.log(probability) / upper)


class PCCorrelation(Distribution):
    """For the correlation of an `AR1` field (Sorbye and Rue, 2017).

    With `base=0`, which is no dependence, P(|correlation| > threshold) = probability. With
    `base=1`, which is no change in time, P(correlation > threshold) = probability.
    """

    support = constraints.interval(-1.0, 1.0)
    pytree_aux_fields = ("base", "rate")

    def __init__(
        self,
        threshold: float,
        probability: float,
        *,
        base: int = 0,
        validate_args: bool | None = None,
    ) -> None:
        if base not in (0, 1):
            raise ValueError(f"`base` must be 0 or 1, but it is {base!r}.")
        if not -base < threshold < 1:
            raise ValueError(f"`threshold` must lie between {-base} and 1; got {threshold!r}.")
        _check_fractions(probability=probability)
        self.base = base
        if base:
            self.rate = _rate_towards_one(threshold, probability)
        else:
            self.rate = -math.log(probability) / math.sqrt(-math.log1p(-(threshold**2)))
        super().__init__(validate_args=validate_args)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        assert key is not None
        uniform = jax.random.uniform(key, sample_shape, minval=-1)
        kept = -math.expm1(-self.rate * math.sqrt(2)) if self.base else 1.0
        squares = (jnp.log1p(-kept * jnp.abs(uniform)) / self.rate) ** 2
        value = 1 - squares if self.base else jnp.sign(uniform) * jnp.sqrt(-jnp.expm1(-squares))
        inside = 1 - jnp.finfo(value.dtype).eps
        return jnp.clip(value, -inside, inside)

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        value = jnp.asarray(value) * 1.0
        if self.base:
            distance = jnp.sqrt(1 - value)
            log_slope = -jnp.log(distance) - math.log(-math.expm1(-self.rate * math.sqrt(2)))
        else:
            # d = |value| * stretch, and the stretch tends to one at zero.
            squares = jnp.maximum(value**2, jnp.finfo(value.dtype).eps)
            stretch = jnp.sqrt(-jnp.log1p(-squares) / squares)
            distance, log_slope = jnp.abs(value) * stretch, -jnp.log(stretch * (1 - value**2))
        return math.log(self.rate / 2) - self.rate * distance + log_slope


def _rate_towards_one(threshold: float, probability: float) -> float:
    """The distance sqrt(1 - correlation) is at most sqrt(2), so the exponential is cut there."""
    least = math.sqrt((1 - threshold) / 2)
    if probability <= least + 1e-9:
        raise ValueError(
            f"With `base=1` and this `threshold`, `probability` must be above {least:.3g}."
        )

    def excess(rate: float) -> float:
        return math.expm1(-rate * least) / math.expm1(-rate) - probability

    return optimize.brentq(excess, 1e-12, 1 - math.log1p(-probability) / least) / math.sqrt(2)


class PCMixing(Distribution):
    """For the mixing weight of `BYM2`, with P(mixing < upper) = probability. The base is zero.

    As in R-INLA, the prior is then cut at a logit of 12 and normalised, which makes that
    probability somewhat higher on a small graph.
    """

    support = constraints.interval(0.0, float(special.expit(_LOGITS[-1])))
    pytree_aux_fields = ("rate", "_laplacian")

    def __init__(
        self, graph: Any, upper: float, probability: float, *, validate_args: bool | None = None
    ) -> None:
        _check_fractions(upper=upper, probability=probability)
        self._laplacian = laplacian_of(graph)
        if not len(self._laplacian.normals.rows):
            raise ValueError("The graph has no edges, so the mixing weight changes nothing.")
        distance = math.exp(_distances(self._laplacian).spline(special.logit(upper)))
        self.rate = -math.log1p(-probability) / distance
        super().__init__(validate_args=validate_args)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        assert key is not None
        distance = -jnp.log1p(-self._kept * jax.random.uniform(key, sample_shape)) / self.rate
        logits = np.linspace(-40, _LOGITS[-1], 1000)
        logs = _distances(self._laplacian).spline(np.maximum(logits, _LOGITS[0]))
        logs += np.minimum(logits - _LOGITS[0], 0)
        return jax.nn.sigmoid(jnp.interp(jnp.log(distance), logs, logits))

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        # Below the table the distance is proportional to the weight, so the density is level.
        value = jnp.maximum(value, float(special.expit(_LOGITS[0])))
        table, t = _distances(self._laplacian), logit(value)
        piece = jnp.clip(
            jnp.searchsorted(_LOGITS, t, method="compare_all") - 1, 0, len(_LOGITS) - 2
        )
        offset = t - jnp.asarray(_LOGITS, t.dtype)[piece]
        log_distance, slope = (
            jnp.polyval(jnp.asarray(powers, t.dtype)[:, piece], offset, unroll=8)
            for powers in (table.powers, table.slope_powers)
        )
        log_slope = log_distance + jnp.log(slope) - jnp.log(value) - jnp.log1p(-value)
        return math.log(self.rate / self._kept) - self.rate * jnp.exp(log_distance) + log_slope

    @property
    def _kept(self) -> float:
        return -math.expm1(-self.rate * math.exp(_distances(self._laplacian).spline(_LOGITS[-1])))


class _Distances(NamedTuple):
    """log d against the logit; and its polynomial, and its slope's, from each of `_LOGITS` on."""

    spline: interpolate.BSpline
    powers: np.ndarray
    slope_powers: np.ndarray


@remembered
def _distances(laplacian: Laplacian) -> _Distances:
    """d^2 = tr(C) - size - log det C, for C = (1 - mixing) I + mixing G, with no eigenvalues."""
    size, mixing = laplacian.size, special.expit(_LOGITS)
    trace = np.sum(laplacian.factored.variances / laplacian.inflation)
    blends = [laplacian.log_blend(odds) for odds in np.exp(_LOGITS)]
    squares = mixing * (trace - size) - size * special.log_expit(-_LOGITS) - blends
    spline = interpolate.make_interp_spline(_LOGITS, np.log(squares) / 2, k=5)
    orders = np.arange(5, -1, -1)
    powers = np.array([spline(_LOGITS[:-1], order) / math.factorial(order) for order in orders])
    return _Distances(spline, powers, (orders[:, None] * powers)[:-1])


def _check_fractions(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < 1:
            raise ValueError(f"`{name}` must lie between 0 and 1, but it is {value!r}.")
