"""What `jaxmm doctor` and `jaxmm bench` measure."""
