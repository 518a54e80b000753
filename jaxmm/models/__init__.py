"""One decoder, one ViT block and one small file for each family, in Flax NNX."""
