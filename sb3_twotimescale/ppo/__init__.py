from sb3_twotimescale.ppo.ppo import TwoTimescalePPO

__all__ = ["TwoTimescalePPO"]
