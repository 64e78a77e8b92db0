# LIBERO's Panda: `--config libero` overrides the base's recipe. Published checkpoints keep their camera keys.
views: 1  # The simulator's cameras and light never change.
grippers:
  - {action: 6, state: 6, empty: 0}  # -1 opens. The state is the left finger, which a rim stops only just short of 0.
