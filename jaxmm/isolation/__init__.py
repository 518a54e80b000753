"""Runs functions in child processes, where a fault in native code ends nothing else."""
