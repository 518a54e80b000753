"""What requests hold of the device's caches, and what later ones may reuse."""
