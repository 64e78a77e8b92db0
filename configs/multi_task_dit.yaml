# LeRobot's multi-task DiT. The executor's values have not been tuned on real weights.
executor:
  steps: 5000
  batch: 32
  learning_rate: 2.0e-4
  lora_rank: 16
  # The plan enters through adaLN_modulation. The attention's layers are omitted, since their names depend on use_rope.
  lora_targets: [adaLN_modulation, mlp, input_proj, output_proj]
