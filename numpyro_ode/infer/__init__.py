"""The engines: each takes a NumPyro model with its data and returns an ArviZ `DataTree`."""

from numpyro_ode.infer.inla import inla
from numpyro_ode.infer.laplace import laplace
from numpyro_ode.infer.mcmc import mcmc

__all__ = ["inla", "laplace", "mcmc"]
