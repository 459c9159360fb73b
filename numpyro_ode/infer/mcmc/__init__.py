"""`mcmc`: NUTS, with the warm-up, coordinates and checkpoints that it needs."""

from numpyro_ode.infer.mcmc.engine import mcmc

__all__ = ["mcmc"]
