"""The engines: each takes a NumPyro model with its data and returns an ArviZ `DataTree`."""

from numpyro_ode.infer.check import check
from numpyro_ode.infer.inla import inla
from numpyro_ode.infer.laplace import laplace
from numpyro_ode.infer.mcmc import mcmc
from numpyro_ode.infer.predict import predict

__all__ = ["check", "inla", "laplace", "mcmc", "predict"]
