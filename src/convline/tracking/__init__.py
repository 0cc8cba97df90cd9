"""Experiment tracking in MLflow, which mirrors a project's files. No other package imports it."""
