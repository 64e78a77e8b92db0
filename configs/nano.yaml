# pi0-nano and pi05-nano on a CPU.
precision: base
views: 1  # The simulator's camera and light never change.
executor:
  steps: 800
  batch: 32
  learning_rate: 8.0e-3
  lora_rank: 32
new_scene:
  steps: 400
  context_dropout: 1  # A nano's features were trained only on the bundled scenes, and are wrong in any other.
