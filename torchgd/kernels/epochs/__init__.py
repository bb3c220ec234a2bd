"""Gradient-descent regression: batches' gradients, and epochs that call the rules."""
