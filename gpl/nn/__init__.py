"""PyTorch infrastructure that is independent of plans and robots."""
