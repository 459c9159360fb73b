"""`marginalize`: integrate latent sites out of an unchanged model."""

from numpyro_ode.sites.marginalize.conditional import Conditional, conditional_of
from numpyro_ode.sites.marginalize.coordinates import linear_constraints
from numpyro_ode.sites.marginalize.marginal import Marginal, marginalize

__all__ = ["Conditional", "Marginal", "conditional_of", "linear_constraints", "marginalize"]
