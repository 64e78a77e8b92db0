# Overrides nano.yaml when the robot is not the one that the nano bases were trained on.
# A LoRA with the projections is enough for pi0-nano, but not for pi05-nano, whose frozen VLM misreads a new state.
executor:
  scope: expert
  steps: 3000
  learning_rate: 2.0e-3
new_scene:
  assumed: true  # A base that has not seen the robot has not seen its scene either.
  steps: 600
