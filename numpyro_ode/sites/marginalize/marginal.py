"""The marginal model."""

import copy
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Array, ArrayLike, Bool
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.primitives import _PYRO_STACK  # NumPyro has no public view of the active handlers.

from numpyro_ode import linalg, mesh, modes
from numpyro_ode.bounds import check_bounds
from numpyro_ode.linalg.operator import Vector
from numpyro_ode.sites.failure import guard, guarded_name, is_guard
from numpyro_ode.sites.marginalize.approximation import Options, approximate
from numpyro_ode.sites.marginalize.conditional import Conditional, conditional_of
from numpyro_ode.sites.marginalize.coordinates import Layout
from numpyro_ode.sites.marginalize.expansion import Integrand
from numpyro_ode.sites.marginalize.function import Function
from numpyro_ode.sites.marginalize.outside import Outside, show
from numpyro_ode.sites.marginalize.plan import Plan, Planner
from numpyro_ode.sites.marginalize.probing import trace_exploration
from numpyro_ode.sites.marginalize.quadrature import check_quadrature
from numpyro_ode.sites.marginalize.survey import Call, Survey, shapes_of, survey, trace_alone
from numpyro_ode.sites.marginalize.terms import Terms, choosing, read_terms
from numpyro_ode.status import Status

_MOST_NODES = 200


def marginalize(
    model: Callable,
    sites: str | Sequence[str],
    *,
    curvature: Literal["exact", "gauss-newton"] = "exact",
    adjoint: Any = None,
    nodes: int = 1,
    structure: Any = "auto",
    start: Mapping[str, ArrayLike] | None = None,
    max_steps: int = 200,
) -> "Marginal":
    """A NumPyro model that is `model` with `sites` integrated out by Laplace's approximation.

    Its density includes every constant, and is taken in the latents' unconstrained coordinates.
    Where the search for their mode fails, the density is zero.

    Args:
        curvature: "gauss-newton" puts the likelihood's Fisher information in the determinant,
            which needs one order of derivatives fewer.
        adjoint: How the mode is differentiated: `modes.Implicit()`, the default, or `KStep(k)`.
        nodes: More than one gives adaptive Gauss-Hermite quadrature, with that many along each
            axis of each independent group.
        structure: Of the Hessian: "auto", "dense", a `linalg.Structure`, or a matrix that is
            nonzero where it may be. Any of them is checked at each evaluation.
        start: Values at which the search starts, by site. The default is the prior's centre.
        max_steps: The most evaluations in one search.
    """
    if not callable(model):
        raise TypeError(f"`model` must be a function, but it is a {type(model).__name__}.")
    names = (sites,) if isinstance(sites, str) else tuple(sites)
    if not names or not all(isinstance(n, str) for n in names) or len(set(names)) < len(names):
        raise ValueError(f"`sites` must name one site or more, each once; got {sites!r}.")
    if curvature not in ("exact", "gauss-newton"):
        raise ValueError(f'`curvature` must be "exact" or "gauss-newton"; got {curvature!r}.')
    if not (adjoint is None or isinstance(adjoint, modes.Implicit | modes.KStep)):
        raise TypeError(
            f"`adjoint` must be `modes.Implicit()` or `modes.KStep(k)`; got {adjoint!r}."
        )
    if not (isinstance(nodes, int) and 1 <= nodes <= _MOST_NODES):
        raise ValueError(f"`nodes` must be an integer from 1 to {_MOST_NODES}; got {nodes!r}.")
    if not (isinstance(max_steps, int) and max_steps >= 1):
        raise ValueError(f"`max_steps` must be a positive integer; got {max_steps!r}.")
    is_named = isinstance(structure, str) and structure in ("auto", "dense")
    if not (is_named or isinstance(structure, linalg.Structure) or np.ndim(structure) == 2):
        raise ValueError(
            f'`structure` must be "auto", "dense", a `linalg.Structure` or a matrix; '
            f"got {structure!r}."
        )
    if stray := set(start or ()) - set(names):
        raise ValueError(f"`start` has values for {sorted(stray)}, which are not in `sites`.")
    options = Options(curvature != "exact", getattr(adjoint, "k", 0), nodes, max_steps)
    declared = None if is_named and structure == "auto" else structure
    return Marginal(model, names, options, Planner(declared), dict(start or {}))


class Marginal:
    """What `marginalize` returns. Call it as you would call `model`."""

    def __init__(
        self,
        model: Callable,
        sites: tuple[str, ...],
        options: Options,
        planner: Planner,
        start: dict,
    ) -> None:
        functools.update_wrapper(self, model, updated=[])
        self.model, self.sites = model, sites
        self._name = "_".join([*sites, "marginal"])
        self._options, self._planner, self._start = options, planner, start
        self._prepared: tuple[Survey, Plan] | None = None
        self._warm_start: Vector | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if any(isinstance(handler, numpyro.plate) for handler in _PYRO_STACK):
            raise ValueError("A marginal model can't run in a plate. Put the plate inside `model`.")
        call = functools.partial(self.model, *args, **kwargs)
        sites = self._prepared[0] if self._prepared else survey(call, self.sites)
        outside = show(call, sites, self._start)
        plan = self._prepared[1] if self._prepared else self._plan(call, sites, outside.given)
        conditional, statuses = self._integrate(call, sites, plan, outside)
        if numpyro.get_mask() is False:
            return self._replay(call, sites, outside, conditional)
        _refuse_conditioning(sites)
        if not self._prepared:
            _report_wrong_structure(conditional.status)
        for name, status in statuses.items():
            guard(guarded_name(name), status)
        guard(self._name, conditional.status)
        # The guard rejects a failure, which NaN wouldn't reliably do.
        failed = jnp.any(conditional.status != Status.OK)
        factor = dist.Unit(jnp.where(failed, 0, conditional.log_marginal))
        infer = {"is_auxiliary": True, "conditional": conditional}
        numpyro.sample(self._name, factor, obs=factor.sample(None), infer=infer)

    def conditional(
        self, params: Mapping[str, ArrayLike], *args: Any, **kwargs: Any
    ) -> Conditional:
        """The Gaussian approximation to the latents, with the kept sites at `params`.

        Unless traced, a failure raises an error that names the latents for which it happened.
        """
        prepared = self if self._prepared else self.prepared(*args, **kwargs)

        def choose(site: dict[str, Any]) -> Any:
            name = site["name"]
            if site["type"] == "sample" and site["value"] is None and name not in params:
                raise ValueError(f"`params` has no value for site '{name}'.")
            return jnp.asarray(params[name]) if name in params else None

        trace = trace_alone(functools.partial(prepared, *args, **kwargs), choose)
        conditional = conditional_of(trace)
        assert conditional is not None
        if not isinstance(conditional.status, jax.core.Tracer) and np.any(conditional.status):
            causes = (int(np.max(site["value"])) for site in trace.values() if is_guard(site))
            advice = Status(next(filter(None, causes))).advice
            failed = prepared.describe(np.asarray(conditional.status) != Status.OK)
            raise RuntimeError(f"The search for the mode of {failed} failed. {advice}")
        return conditional

    def prepared(self, *args: Any, **kwargs: Any) -> "Marginal":
        """This model with its structure found from concrete data, so that data may be traced."""
        call = functools.partial(self.model, *args, **kwargs)
        sites = survey(call, self.sites)
        prepared = copy.copy(self)
        prepared._prepared = sites, self._plan(call, sites, {})
        return prepared

    def starting_at(self, flat: Vector) -> "Marginal":
        """This model with the search starting at an earlier mode, except where that is NaN."""
        started = copy.copy(self)
        started._warm_start = flat
        return started

    @property
    def guard(self) -> str:
        """The name of the site that holds the status of each group's search."""
        return f"{self._name}_status"

    @property
    def structure(self) -> linalg.Structure:
        """The structure of a prepared model's Hessian."""
        return self._findings()[1].structure

    @property
    def layout(self) -> Layout:
        """Where a prepared model's latents lie in a flat vector."""
        return self._findings()[0].layout

    def describe(self, groups: Bool[np.ndarray, " groups"]) -> str:
        """The latents of the chosen groups of a prepared model, in words."""
        sites, plan = self._findings()
        rows = plan.structure.groups if plan.grouping else np.zeros(plan.structure.size, int)
        return sites.layout.describe(np.asarray(groups)[rows])

    def _findings(self) -> tuple[Survey, Plan]:
        if self._prepared is None:
            raise AttributeError(
                "This depends on the data: use `marginal.prepared(*args, **kwargs)`."
            )
        return self._prepared

    def _plan(self, call: Call, sites: Survey, given: dict[str, Array]) -> Plan:
        exploration = trace_exploration(call, sites, given, self._planner)
        check_bounds(exploration.program.jaxpr, exploration.inputs)
        plan = self._planner.plan(sites, exploration)
        if self._options.nodes > 1:
            check_quadrature(plan, self._options.nodes)
        return plan

    def _integrate(
        self, call: Call, sites: Survey, plan: Plan, outside: Outside
    ) -> tuple[Conditional, dict[str, Array]]:
        def terms(inputs: dict[str, Array], x: Vector) -> Terms:
            trace = trace_alone(call, choosing(sites.layout, x, inputs))
            if changed := set(shapes_of(trace, exclude=sites.inputs)) ^ set(sites.shapes):
                raise ValueError(
                    f"Site '{min(changed)[0]}' has another shape than this model was prepared for. "
                    "Call `prepared` with the new data."
                )
            terms = read_terms(trace, sites, x, plan.idle, self._options.fisher)
            return terms._replace(logs=mesh.split(terms.logs)) if plan.grouping else terms

        start = outside.start
        if self._warm_start is not None:
            start = jnp.where(jnp.isnan(self._warm_start), start, self._warm_start)
        function = Function.trace(terms, outside.inputs, start, owner=self._planner)
        integrand = Integrand(function.bind(outside.inputs), plan)
        results = mesh.joined(approximate(self._options, integrand, start))._asdict()
        statuses = results.pop("statuses")
        return Conditional(**results, _integrand=integrand, layout=sites.layout), statuses

    def _replay(
        self, call: Call, sites: Survey, outside: Outside, conditional: Conditional
    ) -> None:
        """Under `Predictive`, show the hidden sites, with the latents drawn given the data."""
        noise = jax.random.normal(
            numpyro.prng_key(), conditional.mode.shape, conditional.mode.dtype
        )
        x = jnp.where(jnp.isnan(conditional.log_marginal), jnp.nan, conditional.draw(noise)[0])
        drawn = handlers.substitute(call, substitute_fn=choosing(sites.layout, x, outside.inputs))
        handlers.block(drawn, hide=[*sites.inputs, *sites.shown])()


def _refuse_conditioning(sites: Survey) -> None:
    """A handler around the marginal never sees the sites inside the integral."""
    for handler in _PYRO_STACK:
        if isinstance(handler, handlers.condition | handlers.do) and (
            names := sorted(sites.hidden.intersection(handler.data or ()))
        ):
            kind = type(handler).__name__
            raise ValueError(
                f"`{kind}` around a marginal model cannot reach {names}, inside the integral. "
                f"Write `marginalize({kind}(model, ...), sites)`."
            )


def _report_wrong_structure(status: Array) -> None:
    """Our engines count failures, but NumPyro's would take this one for a divergence."""
    message = f"`marginalize` failed its check. {Status.WRONG_STRUCTURE.advice}"
    is_wrong = jnp.any(status == Status.WRONG_STRUCTURE)
    if not isinstance(is_wrong, jax.core.Tracer):
        if is_wrong:
            raise ValueError(message)
        return

    def warn(is_wrong: np.ndarray) -> None:
        if is_wrong:  # Under `vmap` both branches run.
            warnings.warn(f"{message} The density there counts as zero.", stacklevel=1)

    jax.lax.cond(is_wrong, lambda: jax.debug.callback(warn, is_wrong), lambda: None)
