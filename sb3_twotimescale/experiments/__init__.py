"""Compare algorithms over envs, settings and seeds.

The process that calls ``compare`` schedules the runs, stores their records and writes the report.
Only the worker processes import torch.
"""

from sb3_twotimescale.experiments.comparison import Comparison, compare
from sb3_twotimescale.experiments.custom_arms import register_algorithm

__all__ = ["Comparison", "compare", "register_algorithm"]
