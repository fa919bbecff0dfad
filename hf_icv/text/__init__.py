"""Plain measures of text, which need no model."""
