"""The ONNX model that an engine is built from, as it is or rewritten for fp16."""
