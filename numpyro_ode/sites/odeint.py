"""`odeint`: an ODE solve as a site of a NumPyro model."""

from collections.abc import Callable
from typing import Any

import diffrax
from jaxtyping import Array, ArrayLike, PyTree

from numpyro_ode.ode import Design, Doses, solve
from numpyro_ode.sites.failure import guarded_site


def odeint(
    name: str,
    rhs: Callable[[Any, Any, Any], PyTree],
    y0: PyTree,
    ts: ArrayLike | Design,
    args: PyTree = None,
    *,
    t0: ArrayLike = 0.0,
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
