"""Latent Gaussian fields with sparse precisions, as NumPyro distributions, and their priors."""

from numpyro_ode.fields.areal import BYM2, ICAR
from numpyro_ode.fields.field import Field
from numpyro_ode.fields.graph import Graph
from numpyro_ode.fields.priors import PCCorrelation, PCMixing, PCScale
from numpyro_ode.fields.series import AR1, RandomWalk
from numpyro_ode.fields.sparse import Matern, SparseNormal

__all__ = [
    "AR1",
    "BYM2",
    "ICAR",
    "Field",
    "Graph",
    "Matern",
    "PCCorrelation",
    "PCMixing",
    "PCScale",
    "RandomWalk",
    "SparseNormal",
]
