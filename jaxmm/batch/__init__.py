"""`jaxmm batch`: its inputs, its results file, and the workers between them."""
