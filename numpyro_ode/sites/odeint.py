"""`odeint`: an ODE solve as a site of a NumPyro model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import diffrax
import jax
from jaxtyping import Array, ArrayLike, PyTree

from numpyro_ode.ode import Design, Doses, solve
from numpyro_ode.ode.prepare import DEFAULT_T0
from numpyro_ode.sites.branches import may_jump
from numpyro_ode.sites.failure import guarded_site
from numpyro_ode.sites.mistakes import NoSites, check_name

# Unlike a handler, this reaches inside `marginalize`, and `jit` knows that it changes a trace.
_watcher = jax.make_user_context(None)


def odeint(
    name: str,
    rhs: Callable[[Any, Any, Any], PyTree],
    y0: PyTree,
    ts: ArrayLike | Design,
    args: PyTree = None,
    *,
    t0: ArrayLike = DEFAULT_T0,
    subject: ArrayLike | None = None,
    doses: Doses | None = None,
    breaks: ArrayLike | None = None,
    method: str | diffrax.AbstractSolver = "auto",
    sensitivity: str = "auto",
    rhs_jacobian: Any = None,
    rtol: float | None = None,
    atol: PyTree = None,
    max_steps: int | None = None,
) -> PyTree[Array]:
    """The states of y' = rhs(t, y, args) at `ts`, recorded as the deterministic site `name`.

    The other arguments are those of `numpyro_ode.ode.solve`. A pytree state is recorded leaf by
    leaf, as `name.key`. Where a solve fails, the model's density is zero and its predictions are
    NaN.
    """
    check_name(name)
    if _watcher.value is not None:
        rhs = _watched(name, rhs, _watcher.value)
    # The solve's own trace is the same whether or not anybody watches.
    with _watcher(None), NoSites(f"The `rhs` of '{name}'"):
        solution = solve(
            rhs,
            y0,
            ts,
            args,
            t0=t0,
            subject=subject,
            doses=doses,
            breaks=breaks,
            method=method,
            sensitivity=sensitivity,
            rhs_jacobian=rhs_jacobian,
            rtol=rtol,
            atol=atol,
            max_steps=max_steps,
        )
    return guarded_site(name, solution.ys, solution.status)


@contextlib.contextmanager
def watching_for_jumps() -> Iterator[list[str]]:
    """Collect the names of the sites, as they are traced, whose `rhs` may hide a jump."""
    names: list[str] = []
    with _watcher(lambda name: names.append(name)):
        yield names


def _watched(name: str, rhs: Callable, report: Callable[[str], None]) -> Callable:
    def watched(t: Array, y: PyTree, args: PyTree) -> PyTree:
        if may_jump(jax.make_jaxpr(lambda t, y: rhs(t, y, args))(t, y).jaxpr):
            report(name)
        return rhs(t, y, args)

    return watched
