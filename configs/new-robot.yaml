# Overrides a full-size recipe when the base is not tuned to the robot. It has not been tuned on real weights.
executor:
  scope: expert
  steps: 10000
  batch: 16
  learning_rate: 5.0e-5
new_scene:
  assumed: true  # A base that has not seen the robot has not seen its scene either.
