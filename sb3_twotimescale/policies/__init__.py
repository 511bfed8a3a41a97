"""SB3's policies with the aids that make learning independent of an env's units. They are plain torch modules."""
