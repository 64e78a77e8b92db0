"""General helpers that depend on the standard library and small packages only."""
