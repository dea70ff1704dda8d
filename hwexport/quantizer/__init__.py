"""Post-training quantization: a float graph and samples in, an integer graph and its error out.

Four phases each return a value, and each imports only the phases before it:

1. `calibration` measures the float graph's tensors on the samples.
2. `formats` plans the number formats of the ports and of the other tensors.
3. `lowering` builds the integer graph.
4. `analysis` measures the integer graph's error and derives the warnings.

`quantize` runs phases 2 and 3. `widening` and `search` repeat them with other widths.
"""
