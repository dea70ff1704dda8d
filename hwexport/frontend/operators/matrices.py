"""MatMul and Gemm."""

from hwexport.frontend.call import Call, lowers
from hwexport.frontend.products import product
from hwexport.frontend.tensor import Tensor


@lowers("MatMul")
def matmul(call: Call) -> Tensor:
    return product(call[0], call[1])


def general_product(call: Call, a: Tensor, b: Tensor) -> Tensor:
    """Gemm without its addend."""
    a = a.move_axis(-1, -2) if call.attribute("transA", 0) else a
    b = b.move_axis(-1, -2) if call.attribute("transB", 0) else b
    return product(a, b) * float(call.attribute("alpha", 1.0))


@lowers("Gemm")
def gemm(call: Call) -> Tensor:
    y = general_product(call, call[0], call[1])
    addend = call.optional(2)
    beta = call.attribute("beta", 1.0)
    return y if addend is None else y + addend * beta
