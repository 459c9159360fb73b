"""Inner optimisation: solvers, their adjoints, and the Gaussian at a mode."""

from numpyro_ode.modes.adjoints import Implicit, KStep, OneStep, to_optimistix_adjoint
from numpyro_ode.modes.diagnostics import (
    averaging_kernel,
    degrees_of_freedom,
    information_content,
    log_evidence,
    reduced_chi_squared,
)
from numpyro_ode.modes.dual import Assimilation, DualGaussNewton, dual_solve
from numpyro_ode.modes.estimate import Estimate
from numpyro_ode.modes.gauss_newton_cg import GaussNewtonCG
from numpyro_ode.modes.gaussian import Laplace, gauss_newton
from numpyro_ode.modes.grouped import newton
from numpyro_ode.modes.latent_gaussian import LatentGaussian, LatentGaussianNewton
from numpyro_ode.modes.minimiser import Mode, minimise
from numpyro_ode.modes.prior_precision import best_prior_precision
from numpyro_ode.modes.solver import Newton, status_of
from numpyro_ode.modes.transformed import Bounds, PushForward

__all__ = [
    "Assimilation",
    "Bounds",
    "DualGaussNewton",
    "Estimate",
    "GaussNewtonCG",
    "Implicit",
    "KStep",
    "Laplace",
    "LatentGaussian",
    "LatentGaussianNewton",
    "Mode",
    "Newton",
    "OneStep",
    "PushForward",
    "averaging_kernel",
    "best_prior_precision",
    "degrees_of_freedom",
    "dual_solve",
    "gauss_newton",
    "information_content",
    "log_evidence",
    "minimise",
    "newton",
    "reduced_chi_squared",
    "status_of",
    "to_optimistix_adjoint",
]
