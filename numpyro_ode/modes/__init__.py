"""Inner optimisation: solvers, their adjoints, and the Gaussian at a mode."""

from numpyro_ode.modes.adjoints import Implicit, KStep, OneStep, to_optimistix_adjoint
from numpyro_ode.modes.gauss_newton_cg import GaussNewtonCG
from numpyro_ode.modes.grouped import newton
from numpyro_ode.modes.latent_gaussian import LatentGaussian, LatentGaussianNewton
from numpyro_ode.modes.minimiser import Mode, minimise
from numpyro_ode.modes.solver import Newton, status_of

__all__ = [
    "GaussNewtonCG",
    "Implicit",
    "KStep",
    "LatentGaussian",
    "LatentGaussianNewton",
    "Mode",
    "Newton",
    "OneStep",
    "minimise",
    "newton",
    "status_of",
    "to_optimistix_adjoint",
]
