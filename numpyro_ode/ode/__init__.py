"""Differentiable ODE solves in plain JAX."""

from numpyro_ode.ode.analysis import Sensitivities, objective, sensitivities
from numpyro_ode.ode.dosing.doses import Design, Doses
from numpyro_ode.ode.methods import BDF, Adams, Rosenbrock
from numpyro_ode.ode.piecewise import Piecewise
from numpyro_ode.ode.solve import Solution, solve

__all__ = [
    "BDF",
    "Adams",
    "Design",
    "Doses",
    "Piecewise",
    "Rosenbrock",
    "Sensitivities",
    "Solution",
    "objective",
    "sensitivities",
    "solve",
]
