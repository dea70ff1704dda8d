"""`--train`: from an ONNX file to the three integer graphs of `ir.training`.

The trained initializers become inputs of the float graph, so their gradients are those of the
file's own parameters, however it shares, transposes or reshapes them. `flow.py` has the order.
"""
