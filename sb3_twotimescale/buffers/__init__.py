"""Building buffers, and the ways into and out of them."""
