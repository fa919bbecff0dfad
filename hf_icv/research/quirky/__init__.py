"""The Quirky Models benchmark: tasks, fine-tuning and transfer."""
