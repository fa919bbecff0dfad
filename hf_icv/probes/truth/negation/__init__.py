"""Truth probes that contrast each statement with its negation, and so need few labels or none."""
