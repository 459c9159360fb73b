"""Structured symmetric matrices: solves, log determinants, sampling and marginal variances."""

from numpyro_ode.linalg.banded import Banded
from numpyro_ode.linalg.blocks import Blocks
from numpyro_ode.linalg.bordered import Bordered
from numpyro_ode.linalg.choice import from_pattern
from numpyro_ode.linalg.constrained import Constrained
from numpyro_ode.linalg.dense import Dense, Diagonal, from_diagonal, from_matrix
from numpyro_ode.linalg.operator import Cholesky, Structure, Symmetric
from numpyro_ode.linalg.reordered import Reordered
from numpyro_ode.linalg.sparse import Sparse

__all__ = [
    "Banded",
    "Blocks",
    "Bordered",
    "Cholesky",
    "Constrained",
    "Dense",
    "Diagonal",
    "Reordered",
    "Sparse",
    "Structure",
    "Symmetric",
    "from_diagonal",
    "from_matrix",
    "from_pattern",
]
