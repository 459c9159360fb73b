"""Differential equations and latent Gaussian structure for NumPyro models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpyro_ode import fields, linalg, modes, ode
    from numpyro_ode.data import Events, read_events
    from numpyro_ode.infer.check import check
    from numpyro_ode.infer.inla import inla
    from numpyro_ode.infer.laplace import laplace
    from numpyro_ode.infer.mcmc import mcmc
    from numpyro_ode.infer.predict import predict
    from numpyro_ode.ode import Doses
    from numpyro_ode.report.plots import plot_failures, plot_trajectories, plot_vpc
    from numpyro_ode.sites.argmin import argmin
    from numpyro_ode.sites.marginalize import marginalize
    from numpyro_ode.sites.odeint import odeint
    from numpyro_ode.status import Status

__all__ = [
    "Doses",
    "Events",
    "Status",
    "argmin",
    "check",
    "fields",
    "inla",
    "laplace",
    "linalg",
    "marginalize",
    "mcmc",
    "modes",
    "ode",
    "odeint",
    "plot_failures",
    "plot_trajectories",
    "plot_vpc",
    "predict",
    "read_events",
]

# Names load on first use, so that the plain layers never pay for NumPyro, BlackJAX or ArviZ.
_HOMES = {
    "Doses": "ode",
    "Events": "data",
    "Status": "status",
    "argmin": "sites.argmin",
    "check": "infer.check",
    "inla": "infer.inla",
    "laplace": "infer.laplace",
    "marginalize": "sites.marginalize",
    "mcmc": "infer.mcmc",
    "odeint": "sites.odeint",
    "plot_failures": "report.plots",
    "plot_trajectories": "report.plots",
    "plot_vpc": "report.plots",
    "predict": "infer.predict",
    "read_events": "data",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
