"""The code that runs in RoboCasa's interpreter, behind LeRobot's env server.

That interpreter imports this package as `gpl_robosuite_envs`, without the rest of GPL. So its modules import each
other relatively, and import nothing else of GPL.
"""

import gymnasium as gym

# Wrappers are disabled, since they would hide `task_description` from the server.
gym.register(
    "gpl_robosuite_envs/kitchen",
    f"{__name__}.kitchen:RoboCasaServerEnv",
    order_enforce=False,
    disable_env_checker=True,
)
