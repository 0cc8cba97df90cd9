"""Calibration, thresholds, metrics and error analysis of a trained model."""
