"""From out-of-sample predictions to thresholds and intervals, stored beside the model."""
