"""Answer probes: whether the model's own answer is right."""
