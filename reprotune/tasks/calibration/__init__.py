"""Calibrated answering: give an answer, and the chance that it is right."""
