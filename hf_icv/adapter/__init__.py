"""An adapter: its config and tensors, and how it is saved, summed and merged."""
