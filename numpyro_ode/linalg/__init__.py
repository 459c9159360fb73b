"""Structured symmetric matrices: solves, log determinants, sampling and marginal variances."""

from numpyro_ode.linalg.dense import Dense, Diagonal, from_diagonal, from_matrix
from numpyro_ode.linalg.operator import Cholesky, Structure, Symmetric

__all__ = [
    "Cholesky",
    "Dense",
    "Diagonal",
    "Structure",
    "Symmetric",
    "from_diagonal",
    "from_matrix",
]
