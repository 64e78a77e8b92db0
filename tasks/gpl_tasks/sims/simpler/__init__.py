"""SimplerEnv's WidowX tasks, on ManiSkill."""
