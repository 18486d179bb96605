"""The operators that onnxruntime's optimiser, quantiser and model builder write.

They are in the domain `com.microsoft`, and are built on the bodies of ONNX's own operators.
"""
