"""The methods of fitting, each named in `hf_icv.registry.METHODS`."""
