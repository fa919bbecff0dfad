"""The `hf-icv` command: parse arguments, call the library, print."""
