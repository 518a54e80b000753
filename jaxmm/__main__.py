"""`python -m jaxmm`."""

from jaxmm.cli import main

main()
