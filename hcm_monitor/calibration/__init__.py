"""From held-out predictions to thresholds and intervals, stored beside the model."""
