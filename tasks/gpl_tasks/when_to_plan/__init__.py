"""The five envs of *When to Plan* (arXiv:2607.16421), as the Gymnasium ids `gpl-when-to-plan/NAME`."""
