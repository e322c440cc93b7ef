# Add to any of the hardware configs. P-CCC is better when higher, and Lightning's default mode is "min".
trainer:
  callbacks:
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args: {monitor: val/pccc, mode: max, patience: 3}
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        monitor: val/pccc
        mode: max
        filename: "epoch{epoch}-pccc{val/pccc:.4f}-brier{val/brier:.4f}"
        auto_insert_metric_name: false
