"""Reverse-mode automatic differentiation of the float graph.

Gradients are built with the frontend's `Tensor` and `products`, and use nothing else from it.
"""
