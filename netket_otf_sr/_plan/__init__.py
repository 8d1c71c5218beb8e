"""Chooses, once per model and shape, how to hold the Jacobian and how to solve."""
