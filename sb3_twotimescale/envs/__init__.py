"""Stepping envs for training, checking what they return, and saving their state."""
