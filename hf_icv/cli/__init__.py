"""The `hf-icv` command. Each command imports the library only when it gets to work, so that help comes at once."""
