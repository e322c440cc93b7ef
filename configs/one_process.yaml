# One CPU process. The metric's options are set here too.
trainer:
  accelerator: cpu
  devices: 1
  max_epochs: 40
model:
  metric:
    class_path: torch_pccc.PCCC
    init_args:
      task: multiclass
      num_classes: 10
      from_logits: true
      confidence: 0.95
