# Every GPU of the machine, with bf16 activations. The metric's state stays in float64.
trainer:
  accelerator: gpu
  devices: auto
  strategy: ddp
  precision: bf16-mixed
  max_epochs: 40
