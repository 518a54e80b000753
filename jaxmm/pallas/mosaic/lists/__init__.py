"""Builds the work lists that the blocks of a Hopper kernel read.

These are small Triton kernels that load every length, so each is compiled once for all buckets. As
XLA operations they would be dozens of launches, and most of the time that a program takes to
compile. They depend on no layer's data, so XLA keeps one launch of each for all layers.
"""
