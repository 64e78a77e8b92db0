"""Fitting a planner and an executor to demos, under a frozen base."""
