"""A fitted run, and its files."""
