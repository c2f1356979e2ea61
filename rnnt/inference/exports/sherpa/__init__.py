"""Exports for sherpa-onnx, in the layout that it has for NeMo's transducers."""
