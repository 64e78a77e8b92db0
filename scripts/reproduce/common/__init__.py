"""What the studies share: their cache, datasets, runs, rollouts and tables."""
