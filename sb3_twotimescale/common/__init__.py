"""The frame buffer. The manual and saved files refer to its import path."""
