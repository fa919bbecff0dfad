"""Apply interventions to a running model, with the right λ at each token."""
