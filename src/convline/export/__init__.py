"""ONNX export, int8 quantization, and verification of the exported file."""
