"""A converted model (fp16, int8, simplified, optimised) as a source of tensors."""
