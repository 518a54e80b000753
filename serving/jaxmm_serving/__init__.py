"""The HTTP server behind `jaxmm serve`."""
