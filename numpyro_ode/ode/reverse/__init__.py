"""Gradients by a backward pass over a checkpointed forward solution."""

from numpyro_ode.ode.reverse.sweep import pull_back

__all__ = ["pull_back"]
