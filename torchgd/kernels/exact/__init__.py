"""The loops of the exact solvers, and of the passes that reduce the rows for them."""
