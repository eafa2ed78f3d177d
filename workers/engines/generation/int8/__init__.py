"""The paged path in int8 on a CPU: a whole step as one ONNX graph."""
