# SimplerEnv's WidowX: `--config simpler` overrides the base's recipe. BridgeData's real scenes vary, so views stay on.
grippers:
  - {action: 6, state: 6}  # 1 opens.
