"""The PEFT-shaped front door: config, model, calibration and Auto registration."""
