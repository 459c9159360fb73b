"""The methods behind `method=`. Each is a diffrax solver."""

from typing import NamedTuple

import diffrax

from numpyro_ode.ode.methods.adams import Adams
from numpyro_ode.ode.methods.bdf import BDF
from numpyro_ode.ode.methods.explicit import Explicit
from numpyro_ode.ode.methods.foreign import Foreign
from numpyro_ode.ode.methods.inverse import SMALL
from numpyro_ode.ode.methods.rosenbrock import Rosenbrock
from numpyro_ode.ode.methods.stepper import Stepper

# The implicit methods hold dense matrices. "auto" sets room aside for them before it knows that
# it needs any, and so gives up sooner.
MOST_STATES, MOST_STATES_AUTO = 10_000, 3_000

_NAMED: dict[str, Stepper] = {
    "tsit5": Explicit(diffrax.Tsit5()),
    "rk45": Explicit(diffrax.Dopri5()),
    "dopri8": Explicit(diffrax.Dopri8()),
    "adams": Adams(),
    "rosenbrock": Rosenbrock(),
    "bdf": BDF(),
}


class Method(NamedTuple):
    """A solver to start each segment with, and one to go on with if it turns out stiff."""

    solver: Stepper
    fallback: Stepper | None = None

    @property
    def solvers(self) -> tuple[Stepper, ...]:
        return (self.solver,) if self.fallback is None else (self.solver, self.fallback)

    def for_high_orders(self) -> "Method":
        """The same for second and higher derivatives, where Rosenbrock is slow to compile."""
        return self if self.fallback is None else self._replace(fallback=BDF())


def choose_method(method: str | diffrax.AbstractSolver, states: int) -> Method:
    if isinstance(method, diffrax.AbstractSolver):
        solver = method if isinstance(method, Stepper) else Foreign(method)
    elif method == "auto":
        fallback = Rosenbrock() if states <= SMALL else BDF()
        return Method(_NAMED["tsit5"], fallback if states <= MOST_STATES_AUTO else None)
    elif isinstance(method, str) and method in _NAMED:
        solver = _NAMED[method]
    else:
        names = ", ".join(map(repr, ["auto", *_NAMED]))
        raise ValueError(f"`method` must be a diffrax solver or one of {names}, not {method!r}.")
    if isinstance(solver, Rosenbrock | BDF) and states > MOST_STATES:
        raise ValueError(
            f"The stiff methods hold a dense Jacobian, and take at most {MOST_STATES} states, but "
            f"`y0` has {states}. For independent systems, use `subject=`."
        )
    return Method(solver)
