"""Requests: constraints and costs on the sampled plans. None of them retrains the plan head or the VLA."""
