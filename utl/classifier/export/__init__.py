"""Export of a model to one ONNX file."""
