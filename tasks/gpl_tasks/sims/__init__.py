"""Tasks in LIBERO, SimplerEnv and RoboCasa. A simulator is imported only when one of its envs is first reset."""
