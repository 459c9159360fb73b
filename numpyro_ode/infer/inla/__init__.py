"""`inla`: integrate over the hyperparameters of a marginal model."""

from numpyro_ode.infer.inla.engine import inla

__all__ = ["inla"]
