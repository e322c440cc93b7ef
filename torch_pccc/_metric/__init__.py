"""A stream that owns a state, the TorchMetrics `Metric` around it, and its life under a Trainer."""
