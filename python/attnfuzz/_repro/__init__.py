"""Writes a finding as a standalone script, which needs only the library that the subject uses."""
