"""Detection metrics, thresholds and confidence intervals. Adversarial is the positive class."""
