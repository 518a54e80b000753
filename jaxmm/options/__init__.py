"""Declares and checks the options of the engine."""
