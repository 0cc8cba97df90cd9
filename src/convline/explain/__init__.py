"""Inspect a network: layer summaries, feature maps, Grad-CAM and per-image explanations."""
