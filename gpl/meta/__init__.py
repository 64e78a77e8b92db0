"""The meta-MDP of *When to Plan* (arXiv:2607.16421), and its trainer. This package does not depend on a VLA."""
