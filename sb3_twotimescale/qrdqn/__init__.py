from sb3_twotimescale.qrdqn.qrdqn import TwoTimescaleQRDQN

__all__ = ["TwoTimescaleQRDQN"]
