"""Adapters for public kernels. Each imports its library, so none is imported before it is asked for.

A standalone script repeats an adapter's source, so it and its helpers use only the library and the call.
"""
