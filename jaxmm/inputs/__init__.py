"""Messages to token ids, pixels and positions. Nothing here imports JAX."""
