# lightning.pytorch==2.6.6
seed_everything: 0
data:
  path: counts.npy
  background: 0.0
model:
  class_path: lightning_kan.solvers.PET
  init_args:
    size: 4
    penalty: tv
    regularization: 0.1
    accelerate: true
    tolerance: 1.0e-05
    memory_slack: 0.9
trainer:
  devices: '1'
  max_steps: 4
out: run
