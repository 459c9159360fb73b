"""Each observation's predictive distribution given the others, with no refit.

An observation sees the latents through its distribution's parameters, which move along one line.
Dividing the Gaussian on that line by the observation's own quadratic leaves the *cavity*: the
posterior without it. Integrals against the cavity are then one-dimensional.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betainc, logsumexp, ndtr
from jaxtyping import Array
from numpyro import distributions as dist
from numpyro.distributions import biject_to
from numpyro.distributions.constraints import is_dependent
from scipy import special

from numpyro_ode.infer.layout import kind_of
from numpyro_ode.linalg import Symmetric
from numpyro_ode.linalg.operator import Vector
from numpyro_ode.sites.marginalize.coordinates import unwrapped
from numpyro_ode.sites.marginalize.function import Function

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(32)
_BATCH = 32
# There is no answer if the curvature that is left out could move log CPO by more than this.
_FIRM = 0.4
_COUNTS = (dist.BernoulliProbs, dist.BernoulliLogits, dist.BinomialProbs, dist.BinomialLogits)


class HeldOut(NamedTuple):
    """log p(y | the others) and P(Y <= y | the others). NaN where there is no answer."""

    log_cpo: Any
    pit: Any


class _Observed(NamedTuple):
    value: Array
    weight: Any  # The site's scale, and zero where it is masked.
    arguments: dict[str, Array]


class _Moments(NamedTuple):
    """Of a predictor, under the latents' covariance S. Each is a sum of one share a probe."""

    variance: Array
    covariance: Array  # With the site's first predictor.
    bend: Array  # tr(its Hessian S).
    # Of the shares of the variance and of the bend.
    variance_squares: Array
    bend_squares: Array
    mixed: Array


class _Path(NamedTuple):
    """An argument in unconstrained space, t sds along the line: start + slope (e^(ct) - 1) / c."""

    link: Any
    start: Array
    slope: Array
    c: Array
    doubt: Array  # How far `c` may be off, where the curvature is not all along the line.

    def __call__(self, t: Array) -> Array:
        return self.link(self.start + self.slope * jnp.expm1(jnp.minimum(self.c * t, 50)) / self.c)


def combine(parts: list[dict[str, HeldOut]], weights: np.ndarray) -> dict[str, HeldOut]:
    """Mix over the hyperparameters, whose weights lose each observation's likelihood too."""
    mixed = {}
    for name in parts[0]:
        log_cpo, pit = np.stack([part[name] for part in parts], axis=-1)
        logs = np.log(weights) - log_cpo
        total = special.logsumexp(logs, axis=-1, keepdims=True)
        mixed[name] = HeldOut(-total[..., 0], np.sum(np.exp(logs - total) * pit, axis=-1))
    return mixed


def hold_out(
    trace: Callable[[Vector], dict], mode: Vector, shift: Vector, inverse: Symmetric
) -> dict[str, HeldOut]:
    """For each observed site of scalars whose distribution can be built from its arguments."""
    kinds: dict[str, Any] = {}

    def read(x: Vector) -> dict[str, _Observed]:
        found = {
            name: _read(site) for name, site in trace(x).items() if kind_of(site) == "observed"
        }
        kinds.update({name: pair[0] for name, pair in found.items() if pair})
        return {name: pair[1] for name, pair in found.items() if pair}

    observe = Function.trace(read, mode)
    depends, sites = observe.dependence(), observe(mode)
    links = {
        name: {
            a: biject_to(kinds[name].arg_constraints[a])
            for a, moves in d.arguments.items()
            if moves
        }
        for name, d in depends.items()
        if not (d.value or d.weight)
    }

    def predictors(x: Vector) -> dict[str, list[Array]]:
        moved = observe(x)
        return {n: [link.inv(moved[n].arguments[a]) for a, link in links[n].items()] for n in links}

    starts, shifts = jax.jvp(predictors, (mode,), (shift,))
    moments = _moments(predictors, mode, inverse)
    held = {}
    for name, own in links.items():
        paths, tilt, is_line = _line(list(own.values()), starts[name], shifts[name], moments[name])
        found = _predict_if_firm(kinds[name], sites[name], dict(zip(own, paths, strict=True)), tilt)
        is_known = is_line & (sites[name].weight != 0)
        held[name] = HeldOut(*(jnp.where(is_known, part, jnp.nan) for part in found))
    return held


def _read(site: dict[str, Any]) -> tuple[type, _Observed] | None:
    distribution, weight = unwrapped(site["fn"], 1.0 if site["scale"] is None else site["scale"])
    kind = type(distribution)
    parameters = set(inspect.signature(kind.__init__).parameters) - {"self", "is_sparse"}
    is_scalar = not any(is_dependent(c) or c.event_dim for c in kind.arg_constraints.values())
    is_rebuilt = parameters == {*kind.arg_constraints, "validate_args"}
    if distribution.event_dim or not (is_scalar and is_rebuilt):
        return None
    arguments = distribution.get_args()
    shape = jnp.broadcast_shapes(jnp.shape(site["value"]), site["fn"].shape())
    observed = _Observed(site["value"], weight, arguments)
    return kind, jax.tree.map(lambda part: jnp.broadcast_to(part, shape), observed)


def _moments(predictors: Callable, mode: Vector, inverse: Symmetric) -> dict[str, list[_Moments]]:
    """The moments are tr(A S), for matrices A that lie on the precision's pattern.

    Such an A is known from its products with the probes p, so tr(A S) is a sum of u^T A p, for
    vectors u made from S.
    """
    structure = inverse.structure
    probes = structure.probes(mode.dtype)
    duals = jax.grad(lambda p: jnp.sum(structure.inner(inverse.entries, structure.unpack(p))))(
        probes
    )

    def share(pair: tuple[Vector, Vector]) -> dict[str, list[_Moments]]:
        (_, along), (across, both) = jax.jvp(
            lambda x: jax.jvp(predictors, (x,), pair[:1]), (mode,), pair[1:]
        )
        return {
            name: [
                _Moments(a * b, a * across[name][0], c, (a * b) ** 2, c**2, a * b * c)
                for a, b, c in zip(along[name], across[name], both[name], strict=True)
            ]
            for name in along
        }

    steps = -(-len(probes) // _BATCH)
    padding = ((0, -len(probes) % steps), (0, 0))
    batches = tuple(jnp.pad(p, padding).reshape(steps, -1, len(mode)) for p in (probes, duals))
    summed = jax.jit(lambda batch: _sums(jax.vmap(share)(batch)), inline=True)
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(summed, (batches[0][0], batches[1][0])))
    return jax.lax.scan(lambda a, b: (jax.tree.map(jnp.add, a, summed(b)), None), zero, batches)[0]


def _sums(tree: Any) -> Any:
    return jax.tree.map(lambda part: part.sum(axis=0), tree)


def _line(
    links: list, starts: list, shifts: list, moments: list[_Moments]
) -> tuple[list[_Path], Any, Any]:
    """The paths; the latents' shift along them; and whether one line holds all the variation.

    A curved function of one sum of latents, as exp(a + b) is, follows that curve. Curvature in
    other directions, as through an ODE, only moves the predictor's mean.
    """
    if not links:
        return [], 0.0, True
    sd = jnp.sqrt(jnp.where(moments[0].variance > 0, moments[0].variance, jnp.inf))
    paths, across, is_line = [], [], jnp.array(True)
    for link, start, own in zip(links, starts, moments, strict=True):
        slope = own.covariance / sd
        # Equality in Cauchy-Schwarz: the Hessian is a multiple of the gradient's outer square.
        is_along = own.mixed**2 >= (1 - 1e-6) * own.bend_squares * own.variance_squares
        c = jnp.clip(is_along * own.bend / jnp.where(slope == 0, 1, slope), -1, 1)
        doubt = ~is_along * jnp.sqrt(own.bend_squares) / jnp.where(slope == 0, 1, jnp.abs(slope))
        c = jnp.where(jnp.abs(c) < 1e-9, 1e-9, c)
        paths.append(_Path(link, start, slope, c, jnp.minimum(doubt, 1)))
        across.append(~is_along * own.bend / 2)
        is_line &= slope**2 >= 0.99 * own.variance
    return paths, (shifts[0] + across[0]) / sd, is_line


def _predict_if_firm(kind: type, site: _Observed, paths: dict[str, _Path], tilt: Any) -> HeldOut:
    def bent(side: Array) -> Array:
        moved = {name: path._replace(c=path.c + side * path.doubt) for name, path in paths.items()}
        return _predict(kind, site, moved, tilt).log_cpo

    found = _predict(kind, site, paths, tilt)
    is_firm = jnp.abs(jax.vmap(bent)(jnp.array([-1.0, 1.0])) - found.log_cpo).max(axis=0) <= _FIRM
    return HeldOut(*(jnp.where(is_firm, part, jnp.nan) for part in found))


def _predict(kind: type, site: _Observed, paths: dict[str, _Path], tilt: Any) -> HeldOut:
    def distribution(t: Array) -> dist.Distribution:
        moved = {name: path(t) for name, path in paths.items()}
        return kind(**(site.arguments | moved), validate_args=False)

    def log_likelihood(t: Array) -> Array:
        return distribution(t).log_prob(site.value) + jnp.zeros_like(t)

    def cdf(t: Array) -> Array:
        return _cdf(distribution(t), site.value * 1.0) + jnp.zeros_like(t)

    zero = jnp.zeros(site.value.shape)
    first, second, third = (site.weight * _derivative(log_likelihood, k)(zero) for k in (1, 2, 3))
    # The part of the shift that this observation caused goes with it.
    precision = jnp.where(1 + second > 1e-10, 1 + second, jnp.nan)
    mean, sd = (tilt - third / 2 - first) / precision, precision**-0.5

    # Nodes that are close near the posterior, and spread out to cover a much wider cavity.
    low = jnp.arcsinh(jnp.minimum(mean - 5 * sd, tilt - 5) / 2)
    high = jnp.arcsinh(jnp.maximum(mean + 5 * sd, tilt + 5) / 2)
    nodes, weights = (part.reshape(-1, *[1] * zero.ndim) for part in (_NODES, _WEIGHTS))
    growth = jnp.exp(low + (high - low) * (nodes + 1) / 2)
    t, widths = growth - 1 / growth, weights * (high - low) / 2 * (growth + 1 / growth)
    z = (t - mean) / sd
    logs = jnp.nan_to_num(log_likelihood(t), nan=-jnp.inf, neginf=-jnp.inf) - z**2 / 2
    log_cpo = logsumexp(logs, axis=0, b=widths) - jnp.log(sd * np.sqrt(2 * np.pi))
    try:
        # By parts: a distribution function is slow, and may be a step, but its slope is neither.
        slopes = jnp.nan_to_num(_derivative(cdf, 1)(t), posinf=0, neginf=0)
        pit = cdf(2 * jnp.sinh(high)) - jnp.sum(widths * slopes * ndtr(z), axis=0)
    except (NotImplementedError, ValueError):  # It has no such function, or JAX has no such slope.
        pit = jnp.full_like(zero, jnp.nan)
    return HeldOut(log_cpo, jnp.clip(pit, 0, 1))


def _derivative(function: Callable[[Array], Array], order: int) -> Callable[[Array], Array]:
    """Of a function that acts on each entry by itself."""
    inner = function if order == 1 else _derivative(function, order - 1)
    return lambda t: jax.jvp(inner, (t,), (jnp.ones_like(t),))[1]


def _cdf(distribution: dist.Distribution, value: Array) -> Array:
    if not isinstance(distribution, _COUNTS):
        return distribution.cdf(value)
    rest = getattr(distribution, "total_count", 1) - value
    return jnp.where(
        rest > 0, betainc(jnp.maximum(rest, 1.0), value + 1.0, 1 - distribution.probs), 1
    )
