"""Finite Markov decision problems: exact solvers and two-timescale learners. Does not import torch."""

from sb3_twotimescale.tabular.exact.assumptions import AssumptionReport, check_assumptions
from sb3_twotimescale.tabular.exact.evaluation import AverageEvaluation, DiscountedEvaluation
from sb3_twotimescale.tabular.exact.finite_horizon import FiniteHorizonEvaluation
from sb3_twotimescale.tabular.exact.solver import solve
from sb3_twotimescale.tabular.examples import access_control, garnet, river_swim, taxicab
from sb3_twotimescale.tabular.learners.actor_critic.agent import TabularActorCritic
from sb3_twotimescale.tabular.learners.base import UnimprovedWarning
from sb3_twotimescale.tabular.learners.values.q_learning import TabularQLearning
from sb3_twotimescale.tabular.learners.values.td import TabularTD
from sb3_twotimescale.tabular.mdp import FiniteMDP

__all__ = [
    "AssumptionReport",
    "AverageEvaluation",
    "DiscountedEvaluation",
    "FiniteHorizonEvaluation",
    "FiniteMDP",
    "TabularActorCritic",
    "TabularQLearning",
    "TabularTD",
    "UnimprovedWarning",
    "access_control",
    "check_assumptions",
    "garnet",
    "river_swim",
    "solve",
    "taxicab",
]
