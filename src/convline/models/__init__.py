"""Network architectures, their settings, and inference and export helpers."""
