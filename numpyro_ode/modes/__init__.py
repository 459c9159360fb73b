"""Inner optimisation: solvers, their adjoints, and the Gaussian at a mode."""

from numpyro_ode.modes.grouped import newton
from numpyro_ode.modes.solver import Newton, status_of

__all__ = ["Newton", "newton", "status_of"]
