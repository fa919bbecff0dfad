"""Concept probes: does a text or a chat have some property?"""
