"""Each operation's contract, its XLA reference, and the choice of back end."""
