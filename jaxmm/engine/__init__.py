"""Scheduling and bookkeeping on the host. Nothing here imports JAX."""
