"""Run a model over many texts, for its activations, its probabilities or its replies."""
