"""The edits that an adapter can make to activations. Tensors in, tensors out."""
