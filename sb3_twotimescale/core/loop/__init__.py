"""Handing a model's state to a compiled loop, and taking it back.

The step-by-step loop is the reference for all that happens here. It takes over for each step that needs it, such as
one at which a periodic callback is due or at which a callback has changed the model.
"""
