"""The WebGPU target: WGSL kernels, a JavaScript module that runs them, and a demo page."""
