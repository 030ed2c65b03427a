"""ONNX graphs. ONNX Runtime is the judge, and a conversion to PyTorch serves searches."""
