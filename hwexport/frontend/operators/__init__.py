"""The lowerings of ONNX operators. Importing a module registers its operators."""

from hwexport.frontend.operators import (  # noqa: F401
    activations,
    arithmetic,
    branches,
    classical,
    draws,
    einsum,
    gathers,
    loops,
    matrices,
    normalization,
    qonnx,
    quantized,
    recurrent,
    reductions,
    resize,
    scatters,
    selection,
    shapes,
    transformers,
    windows,
)
