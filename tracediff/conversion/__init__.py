"""A converted model (fp16, int8, simplified, optimised) as a source of tensors."""

from tracediff.conversion.compare import compare_conversion
from tracediff.conversion.feeds import conversion_request

__all__ = ["compare_conversion", "conversion_request"]
