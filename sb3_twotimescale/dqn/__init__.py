from sb3_twotimescale.dqn.dqn import TwoTimescaleDQN

__all__ = ["TwoTimescaleDQN"]
