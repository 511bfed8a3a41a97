"""Two-timescale stochastic approximation for a user's own functions (Tadić, sections II to IV)."""

from sb3_twotimescale.approximation.runner import Run, iterate

__all__ = ["Run", "iterate"]
