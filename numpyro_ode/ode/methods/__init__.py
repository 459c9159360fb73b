"""The methods behind `method=`. Each is a diffrax solver."""

from typing import NamedTuple

import diffrax

from numpyro_ode.ode.methods.explicit import Explicit


class Method(NamedTuple):
    """A solver to start each segment with, and one to go on with if it turns out stiff."""

    solvers: tuple[diffrax.AbstractSolver, ...]
    # Whether the solvers' own interpolation is as accurate as their steps.
    interpolates: bool = True


def choose_method(method: str | diffrax.AbstractSolver, states: int) -> Method:
    if isinstance(method, diffrax.AbstractSolver):
        return Method((method,), interpolates=False)
    methods = {
        "auto": Method((Explicit(diffrax.Tsit5()),)),
        "tsit5": Method((Explicit(diffrax.Tsit5()),)),
        "rk45": Method((Explicit(diffrax.Dopri5()),)),
        "dopri8": Method((Explicit(diffrax.Dopri8()),), interpolates=False),
    }
    if method not in methods:
        raise ValueError(
            f"`method` must be a diffrax solver or one of {', '.join(map(repr, methods))}, "
            f"not {method!r}."
        )
    return methods[method]
