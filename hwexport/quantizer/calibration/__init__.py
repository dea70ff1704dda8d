"""Phase 1: choose the samples, and measure the float graph's tensors on them."""
