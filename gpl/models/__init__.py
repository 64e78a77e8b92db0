"""The networks that a run adds to a base."""
