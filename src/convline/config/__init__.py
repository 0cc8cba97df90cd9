"""Composition and validation of settings. No other package imports Hydra."""
