"""Differentiable ODE solves in plain JAX."""

from numpyro_ode.ode.solve import Solution, solve

__all__ = ["Solution", "solve"]
