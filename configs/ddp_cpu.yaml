# Two gloo ranks. The metric needs no setting for this.
trainer:
  accelerator: cpu
  devices: 2
  strategy: ddp
  max_epochs: 40
