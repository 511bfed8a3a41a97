from sb3_twotimescale.td3.td3 import TwoTimescaleTD3

__all__ = ["TwoTimescaleTD3"]
