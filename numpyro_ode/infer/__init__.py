"""The engines: each takes a NumPyro model with its data and returns an ArviZ `DataTree`."""
