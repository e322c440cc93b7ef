# The safer pairing where probabilities matter: select on Brier, which is a proper score, and report P-CCC.
trainer:
  callbacks:
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args: {monitor: val/brier, mode: min, patience: 3}
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        monitor: val/brier
        mode: min
        filename: "epoch{epoch}-brier{val/brier:.4f}-pccc{val/pccc:.4f}"
        auto_insert_metric_name: false
