# Full-size π0.5. The executor's values follow common LoRA practice and have not been tuned on real weights.
# The state is in the prompt, so it has no projection.
executor:
  steps: 5000
  batch: 8
  reuse: 8
  noise_samples: 1
  learning_rate: 2.0e-4
  lora_rank: 16
