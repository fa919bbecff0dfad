"""How the commands in `hf_icv_cli` read their input and show their results."""
