"""Store, fetch and describe adapters and probes."""
