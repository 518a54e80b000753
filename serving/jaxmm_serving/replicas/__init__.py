"""`jaxmm serve --data-parallel-size`: several whole servers, and the front that they share."""
