"""The program list, and all that compiles, loads and runs it."""
