"""Reading and writing ONNX and safetensors files."""
