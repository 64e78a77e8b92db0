# A frozen Transformers encoder, with an action head from scratch. The sizes suit a laptop's CPU.
scene: new  # A head that is trained from scratch needs the keypoints in every scene.
views: 1
head:
  frames: 1500
  steps: 1000
executor:
  scope: expert
  steps: 600
  batch: 64
  noise_samples: 4
  reuse: 24  # so 1,600 frames are encoded
  buffer_frames: 2048
  learning_rate: 2.0e-3
new_scene:
  context_dropout: 0.5
