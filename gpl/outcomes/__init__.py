"""Storing episode outcomes, and selecting plans by them. No weight of the plan head or the VLA changes."""
