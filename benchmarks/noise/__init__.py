"""Whether the tolerance for quantized models passes healthy servers and catches a fault."""
