"""What the constructors' shared parameters mean. Each class's docstring gets its own, with its defaults."""

import inspect
import re
import textwrap
from typing import Any, TypeVar

from sb3_twotimescale.settings import DEFAULT

Class = TypeVar("Class", bound=type)

MEANINGS = {
    "policy": '``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"``, or a policy class.',
    "env": "the env to learn in: a Gymnasium env, its id, or a VecEnv.",
    "gamma": "the discount factor.",
    "max_grad_norm": "the bound on the gradient's norm; None turns clipping off.",
    "stats_window_size": "the number of episodes over which the logged returns and lengths are averaged.",
    "tensorboard_log": "a folder for TensorBoard's logs, or None for no such logs.",
    "policy_kwargs": "arguments for the policy, such as ``net_arch``. They are added to the default ones.",
    "verbose": "0 prints nothing, and 1 prints the engine, the step sizes and the logs.",
    "seed": "the seed of the model's own random streams and of its envs.",
    "device": 'where the networks live. ``"auto"`` takes a GPU only for convolutions or a million weights.',
    "_init_setup_model": "whether to build the networks now, which ``load`` leaves for later.",
    "preset": 'other values for the arguments that you leave out: ``"sb3"`` for the defaults and the update of the '
    'stock class, or ``"paper"`` for the algorithm of the bilevel paper exactly, where the class has either.',
    "projection_radius": 'the radius of the ball that holds the slow weights, None for no ball, or ``"auto"`` for 1000 '
    "times their initial norm.",
    "scale_observations": "whether the networks standardise real-valued observations by running statistics. If you "
    "give False, the defaults are those of a plain network: no ``scale_values``, ``layer_norm`` or slow answer.",
    "scale_values": "whether values are learned, and advantages weighed, in units of the targets' running deviation.",
    "engine": '``"fused"`` (numba), ``"torch"``, or ``"auto"`` for the fused one wherever it can run.',
    "use_masking": "whether only the actions that ``env.action_masks()`` allows are taken and learned about.",
    # With a replay buffer
    "buffer_size": "the most transitions that the replay buffer holds. The default shrinks to fit into 8 GB.",
    "learning_starts": "the env steps before the first update.",
    "batch_size": "the samples in one update.",
    "tau": "α, the step size of the target, applied with every update. ``tau=1`` alone is SB3's hard copy.",
    "train_freq": 'the steps of all envs between two rounds of updates, or a pair such as ``(1, "episode")``. '
    "The default is for one env; with more, it and ``gradient_steps`` keep the same updates for each env step.",
    "gradient_steps": "the updates in each round; −1 makes one for each env step of the round.",
    "replay_buffer_class": "the class of the replay buffer, such as ``HerReplayBuffer``; None chooses one.",
    "replay_buffer_kwargs": "arguments for the replay buffer.",
    "optimize_memory_usage": "whether SB3's buffer keeps one array for observations and next observations.",
    "n_steps": "the most rewards in a return. The default is 1 with Dict observations, a ``replay_buffer_class`` or "
    "``optimize_memory_usage``.",
    "target_update_interval": "apply ``tau`` once in this many env steps instead; ``tau`` then defaults to 1.",
    "layer_norm": "whether hidden layers are normalised, and followed by ReLU. Off if you give an ``activation_fn``.",
    "predict_with": 'the network that answers after training: ``"slow"`` (ω), ``"fast"`` (θ), or ``"auto"`` for '
    "the slow one unless it moves only at an interval.",
    "prioritized_replay": "whether transitions with larger errors are sampled more often, and weighed less.",
    "priority_exponent": "the power of an error to which its transition's probability is proportional; 0 is uniform.",
    "importance_sampling_exponent": "how far the weights make up for that, from 0 (not at all) to 1 (fully).",
    "action_noise": "noise on the actions in [−1, 1] during training, such as SB3's ``NormalActionNoise``.",
    "exploration_noise": "the standard deviation of Gaussian noise on those actions. Off with an ``action_noise``.",
    # With ε-greedy exploration
    "double_q": "whether θ chooses the next action that ω values.",
    "exploration_fraction": "the share of a ``learn`` call over which ε falls, in the place of ``exploration_steps``. "
    "Without ``exploration_steps``, this or either of the next two gives SB3's own ε-greedy.",
    "exploration_initial_eps": "the first value of ε, the share of random steps.",
    "exploration_final_eps": "the last value of ε.",
    "exploration_steps": "the env steps over which ε falls, however ``learn`` is split into calls. "
    "Without images, the default is multiplied by the cube root of the number of envs.",
    "exploration_hold": "the most steps for which a random action is held; 1 turns holding off.",
    "hold_throughout": "whether random actions are still held once two rewards have differed or ε has stopped falling.",
    "cut_returns": "whether an n-step return ends before an action that wasn't greedy.",
    # With an actor and a critic
    "actor_learning_rate": "α, the step size of all that the policy depends on. With None, a number or a schedule as "
    "``learning_rate`` drives the actor too, as in SB3, and a power law is multiplied by a decaying ratio.",
    "joint_clipping": "whether ``max_grad_norm`` bounds both sides' gradients as one vector, as in SB3, and not each.",
    "gae_lambda": "λ of generalised advantage estimation; 1 gives plain multi-step returns.",
    "normalize_advantage": "whether to standardise the advantages within each batch.",
    "ent_coef": "the weight of the entropy bonus.",
    "vf_coef": "the weight of the value loss.",
    "use_sde": "whether to explore with state-dependent noise (gSDE).",
    "sde_sample_freq": "the steps between two draws of gSDE's noise; −1 draws once for each rollout.",
    "rollout_buffer_class": "the class of the rollout buffer; None chooses one.",
    "rollout_buffer_kwargs": "arguments for the rollout buffer.",
}


def _default(kind: Any, parameter: inspect.Parameter) -> str:
    if parameter.default is parameter.empty:
        return ""
    own = parameter.default is not None and parameter.default is not DEFAULT
    vector = parameter.default if own else kind.VECTOR_DEFAULTS.get(parameter.name)
    image = vector if own else kind.IMAGE_DEFAULTS.get(parameter.name, vector)
    return f" Default: ``{vector!r}``" + ("." if image == vector else f", and for images ``{image!r}``.")


def documented(kind: Class) -> Class:
    """Complete a class's docstring with a ``:param:`` line for each argument of its constructor."""
    text, *own = re.split(r"^:param (\w+): ", inspect.cleandoc(kind.__doc__ or ""), flags=re.MULTILINE)
    meanings = MEANINGS | {name: " ".join(line.split()) for name, line in zip(own[::2], own[1::2], strict=True)}
    parameters = inspect.signature(kind).parameters.values()
    lines = (f":param {x.name}: {meanings.get(x.name, '')}{_default(kind, x)}" for x in parameters)
    kind.__doc__ = f"{text.rstrip()}\n\n" + "\n".join(textwrap.fill(x, 116, subsequent_indent="    ") for x in lines)
    return kind
