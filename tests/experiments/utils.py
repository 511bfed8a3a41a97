from sb3_twotimescale.experiments.runs import Run


def make_run(algo="a2c", env="CartPole-v1", steps=200, **settings):
    return Run(algo, env, 3, steps, settings, eval_episodes=2, eval_every=None, eval_deterministic=True)


def make_policy_run(policy, env):
    """Return a run that only evaluates ``policy``."""
    return Run("policy", env, 0, 0, {}, eval_episodes=2, eval_every=None, eval_deterministic=True, code=policy)
