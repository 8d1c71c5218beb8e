"""Finds the parts of a model that are cheap to update when a few sites change."""
