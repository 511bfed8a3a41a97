"""The fused engine: torch code, traced once and then run as a single numba call.

``tracing`` records the aten operators that a function calls, and ``rules`` lowers each one to instructions on
``values``. ``program`` collects the instructions and allocates their memory. ``machine`` is their interpreter.
"""
