"""Results as ArviZ reads them, assembled from plain arrays."""
