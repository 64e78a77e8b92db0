"""Fit recipes, as YAML files."""
