"""The playground: a page on which to try adapters, read probes and make an adapter."""
