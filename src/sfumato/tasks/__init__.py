"""Infill, edits and decisions. Each is a prompt, some pins, and a way to read the canvas."""
