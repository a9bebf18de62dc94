"""The operators, by family. Each has a schema, a type rule and a NumPy reference, at its newest ONNX version."""
