"""The wire formats: JSON, safetensors, protobuf, and the two of the Open Inference Protocol."""
