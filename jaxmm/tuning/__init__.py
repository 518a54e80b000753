"""Checks and times kernels on the device at hand, out of harm's way in a child process."""
