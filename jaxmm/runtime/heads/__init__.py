"""What a step makes of the decoder's result. Each head owns its program, packing and reading."""
