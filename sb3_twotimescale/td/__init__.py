from sb3_twotimescale.td.td import TwoTimescaleTD

__all__ = ["TwoTimescaleTD"]
