"""The ONNX importer: from a model file to the float graph."""
