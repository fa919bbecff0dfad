"""Linear algebra and statistics. Tensors in, tensors out."""
