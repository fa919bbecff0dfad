"""Fit and calibrate steering adapters."""
