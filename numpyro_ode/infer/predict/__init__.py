"""`predict`: a model run at the draws of a fit, or of its prior."""

from numpyro_ode.infer.predict.engine import predict

__all__ = ["predict"]
