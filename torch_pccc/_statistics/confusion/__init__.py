"""What happens when forecasts become decisions: the confusion matrix and its rates."""
