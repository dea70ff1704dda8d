"""Code for little memory: layers compute a line of pixels at a time, and pass lines on in rings.

`lines.py` tells what a line of a layer reads, and `planning.py` chooses the layers that run in
turns. `kernels.py` computes a line, in plain C or for the Cortex-M4, and `writer.py` joins them.
"""
