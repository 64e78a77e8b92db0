# Full-size π0. The executor's values follow common LoRA practice and have not been tuned on real weights.
executor:
  steps: 5000
  batch: 8
  reuse: 8
  noise_samples: 1
  learning_rate: 2.0e-4
  lora_rank: 16
  lora_targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj,
                 state_proj, action_in_proj, action_out_proj, action_time_mlp_in, action_time_mlp_out]
