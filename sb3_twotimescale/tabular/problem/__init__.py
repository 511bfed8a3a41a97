"""Validation, sampling and storage of the arrays of a finite MDP."""
