"""Inference with an exported model. It needs only the base install."""
