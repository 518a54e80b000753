"""Finds and reads a model's files, on disk or on the hub. It knows nothing of models."""
