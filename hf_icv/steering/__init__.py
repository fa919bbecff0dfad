"""Apply shifts to a running model."""
