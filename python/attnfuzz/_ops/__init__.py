"""The operations. Each is a subclass of `Subject`, and has its public types and its decorator beside it."""
