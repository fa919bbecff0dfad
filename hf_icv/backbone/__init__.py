"""What the library must know of a base model: its kind, its blocks, its identity, and how to hook it."""
