"""Adapters for public kernels. Each module imports its library, so this package imports none of them.

A standalone script copies an adapter's source, so an adapter may use only its library and the call.
"""
