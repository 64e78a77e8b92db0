# SmolVLA. The executor's values have not been tuned on real weights.
executor:
  steps: 5000
  batch: 32
  learning_rate: 2.0e-4
  lora_rank: 16
