"""Numerical building blocks. Tensors in, tensors out."""
