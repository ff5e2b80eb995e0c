"""Fitting a model. This package and `hcm_monitor.nn` are the only ones that import torch."""
