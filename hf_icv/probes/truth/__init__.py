"""Truth probes: does the model take a statement to be true?"""
