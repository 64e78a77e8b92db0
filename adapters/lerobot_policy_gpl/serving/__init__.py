"""`gpl serve`: one agent behind a websocket, for openpi's clients or the vla-eval harness."""
