"""The GPU kernels: Pallas Mosaic GPU for Hopper, Triton for Ampere and later."""
