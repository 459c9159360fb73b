"""`check`: what the solver and the Laplace approximation did to a fit."""

from numpyro_ode.infer.check.engine import check

__all__ = ["check"]
