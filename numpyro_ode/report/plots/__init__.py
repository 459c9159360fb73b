"""The plots that ArviZ lacks. Each returns ArviZ's `PlotCollection`, for any of its backends."""

from numpyro_ode.report.plots.failures import plot_failures
from numpyro_ode.report.plots.trajectories import plot_trajectories
from numpyro_ode.report.plots.vpc import plot_vpc

__all__ = ["plot_failures", "plot_trajectories", "plot_vpc"]
