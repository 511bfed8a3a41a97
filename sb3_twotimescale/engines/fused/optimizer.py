"""The instructions that update weights: norm clipping and projection, optimiser steps, and Polyak averaging.

They operate on torch's memory, which has no padding, so they access only the entries of their operands. The formulas
are those in the documentation of ``torch.optim``.
"""

import numpy as np
from numba.extending import register_jitable

from sb3_twotimescale.engines.fused.instructions import ADDRESSES, SIZES, VARIANT, view_floats
from sb3_twotimescale.jit import subroutine
from sb3_twotimescale.projection import shrink_factor

register_jitable(_nrt=False, error_model="numpy")(shrink_factor)

SGD, RMSPROP, ADAM = range(3)  # the variants of OPTIMIZER_STEP


@subroutine
def sum_squares(instruction: np.ndarray) -> None:
    """Sum the squares of operand 1. Variant 0 assigns the sum to the scalar operand 0, and variant 1 adds it."""
    addresses = instruction[ADDRESSES:]
    size = instruction[SIZES + 2]
    result = view_floats(addresses[0], 1)
    values = view_floats(addresses[1], size)
    total = np.float32(0)
    for i in range(len(values)):
        total += values[i] * values[i]
    result[0] = total + result[0] if instruction[VARIANT] else total


@subroutine
def clip_by_norm(instruction: np.ndarray) -> None:
    """Rescale one segment of a vector, so that the norm of the full vector is at most ``max_norm``.

    The operands are the segment, the squared norm of the full vector, and ``max_norm``.
    """
    addresses = instruction[ADDRESSES:]
    size = instruction[SIZES + 2]
    values = view_floats(addresses[0], size)
    norm = np.sqrt(view_floats(addresses[1], 1)[0])
    max_norm = view_floats(addresses[2], 1)[0]
    if norm > max_norm:
        factor = np.float32(shrink_factor(norm, max_norm))
        for i in range(len(values)):
            values[i] *= factor


@subroutine
def apply_polyak_update(instruction: np.ndarray) -> None:
    """``target ← (1 − tau) target + tau source``, for the operands ``target``, ``source`` and ``tau``."""
    addresses = instruction[ADDRESSES:]
    size = instruction[SIZES + 2]
    target = view_floats(addresses[0], size)
    source = view_floats(addresses[1], size)
    tau = view_floats(addresses[2], 1)[0]
    for i in range(len(target)):
        target[i] = source[i] if tau == 1 else target[i] + tau * (source[i] - target[i])


@subroutine
def apply_optimizer_step(instruction: np.ndarray) -> None:
    """Apply one step. The operands are weights, gradient, both moments, step count, learning rate, and constants.

    The constants are 1 − β₁ (or 1 − momentum), 1 − β₂ (or 1 − α), ε, coupled weight decay and decoupled weight decay.
    The first size is added to the step count. It is 0 when the step is split among threads.
    """
    addresses = instruction[ADDRESSES:]
    size = instruction[SIZES + 2]
    one = np.float32(1)
    weights = view_floats(addresses[0], size)
    gradient = view_floats(addresses[1], size)
    first_moment = view_floats(addresses[2], size)
    second_moment = view_floats(addresses[3], size)
    step_count = view_floats(addresses[4], 1)
    learning_rate = view_floats(addresses[5], 1)[0]
    constants = view_floats(addresses[6], 5)
    one_minus_beta1 = constants[0]
    one_minus_beta2 = constants[1]
    eps = constants[2]
    weight_decay = constants[3]
    step_count[0] += instruction[SIZES]
    if instruction[VARIANT] == ADAM:
        step = np.int64(step_count[0])
        step_size = np.float32(learning_rate / (1 - (1.0 - one_minus_beta1) ** step))
        bias_correction = np.float32(1 / np.sqrt(1 - (1.0 - one_minus_beta2) ** step))
        decay_factor = one - learning_rate * constants[4]
        for i in range(len(weights)):
            grad = gradient[i] + weight_decay * weights[i]
            mean = first_moment[i] + one_minus_beta1 * (grad - first_moment[i])
            first_moment[i] = mean
            mean_square = second_moment[i] + one_minus_beta2 * (grad * grad - second_moment[i])
            second_moment[i] = mean_square
            weights[i] = decay_factor * weights[i] - step_size * mean / (np.sqrt(mean_square) * bias_correction + eps)
    elif instruction[VARIANT] == RMSPROP:
        for i in range(len(weights)):
            grad = gradient[i] + weight_decay * weights[i]
            mean_square = second_moment[i] + one_minus_beta2 * (grad * grad - second_moment[i])
            second_moment[i] = mean_square
            weights[i] -= learning_rate * grad / (np.sqrt(mean_square) + eps)
    else:
        momentum = one - one_minus_beta1
        for i in range(len(weights)):
            velocity = momentum * first_moment[i] + gradient[i] + weight_decay * weights[i]
            first_moment[i] = velocity
            weights[i] -= learning_rate * velocity
