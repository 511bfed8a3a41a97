"""The two-timescale learners and their compiled kernels."""
