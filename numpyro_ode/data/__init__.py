"""Event tables in NONMEM's layout."""

from numpyro_ode.data.events import Events
from numpyro_ode.data.read import read_events

__all__ = ["Events", "read_events"]
