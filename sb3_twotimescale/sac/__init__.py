from sb3_twotimescale.sac.sac import TwoTimescaleSAC

__all__ = ["TwoTimescaleSAC"]
