"""GPU targets, the memory plan, its solver and its report."""
