"""Boluses, infusions, resets and steady states."""
