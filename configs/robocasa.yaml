# RoboCasa's PandaOmron, in LeRobot's order of the base first: `--config robocasa` overrides the base's recipe.
grippers:
  - {action: 11, state: 14, empty: 0}  # 0.5 or more closes. The fingers start half open.
