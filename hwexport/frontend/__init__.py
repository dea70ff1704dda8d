"""From an ONNX file to the real graph."""
