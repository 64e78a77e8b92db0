"""Running a fitted policy.

Imports go in one direction: agent -> episode -> engine -> sampling -> selection -> state.
"""
