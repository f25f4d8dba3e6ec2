"""Judges the attention calls that a running model makes."""
