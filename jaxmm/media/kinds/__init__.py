"""The kinds of media."""
