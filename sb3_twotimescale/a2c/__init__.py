from sb3_twotimescale.a2c.a2c import TwoTimescaleA2C

__all__ = ["TwoTimescaleA2C"]
