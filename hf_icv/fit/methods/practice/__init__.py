"""The `"practice"` method, for chat models."""
