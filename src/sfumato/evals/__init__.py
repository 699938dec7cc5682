"""Measurements: task scores and speed."""
