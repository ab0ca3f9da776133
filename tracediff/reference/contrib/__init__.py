"""The operators of onnxruntime's own domain, imported when a model has one.

onnx has no schemas for these, so a kernel's keyword defaults are the operator's defaults, and an
attribute or input that the kernel does not name is refused.
"""

from functools import partial

from tracediff.reference.registry import operator

microsoft = partial(operator, domain="com.microsoft")
