"""Exact policy evaluation and optimal policies."""
