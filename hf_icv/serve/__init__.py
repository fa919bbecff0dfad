"""Serve steered replies: the engine, the OpenAI API and the playground."""
