"""What the library needs from a model: its blocks, its activations and its token probabilities."""
