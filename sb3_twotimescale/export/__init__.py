"""Export policies as stock SB3 models and as ONNX files."""
