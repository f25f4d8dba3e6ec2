"""The attention operation."""
