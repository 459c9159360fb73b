"""The primitives that go inside a NumPyro model."""
