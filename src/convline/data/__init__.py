"""Turning a source of labelled images into leakage-free splits and cached pixels."""
