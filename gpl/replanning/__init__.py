"""The agent's replanning options: when to resample a plan, and how many actions to execute before the next pass."""
