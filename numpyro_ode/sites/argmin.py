"""The minimiser of an objective, as a site in a model."""

from collections.abc import Callable
from typing import Any

import optimistix as optx
from jaxtyping import Array, PyTree

from numpyro_ode.modes import minimise
from numpyro_ode.sites.failure import guarded_site
from numpyro_ode.sites.mistakes import NoSites, check_name


def argmin(
    name: str,
    objective: Callable,
    x0: PyTree,
    args: PyTree = None,
    *,
    solver: optx.AbstractMinimiser | optx.AbstractLeastSquaresSolver | None = None,
    adjoint: Any = None,
    max_steps: int = 256,
    options: dict | None = None,
) -> PyTree[Array]:
    """Record the local minimiser of `objective(x, args)` that is reached from `x0`.

    Where the search fails, the model's density is zero and a prediction is NaN.

    Args:
        name: The site's name. A pytree gives one site for each leaf, `name.key`.
        objective: Gives a scalar; or residuals, if `solver` is for least squares. It may close
            over sampled values, and may solve an ODE with `ode.solve`.
        x0: The start, a pytree. It must not depend on the chain's history.
        solver: Any optimistix solver; `modes.Newton()` by default.
        adjoint: `modes.Implicit()` by default, or `modes.KStep(k)`.
        max_steps: The most evaluations of the objective.
        options: For the solver.
    """
    check_name(name)
    with NoSites(f"The objective of '{name}'"):
        mode = minimise(
            objective,
            x0,
            args,
            solver=solver,
            adjoint=adjoint,
            max_steps=max_steps,
            options=options,
        )
    return guarded_site(name, mode.value, mode.status)
