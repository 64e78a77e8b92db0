"""Demonstrations, and a robot's cameras, state and actions."""
