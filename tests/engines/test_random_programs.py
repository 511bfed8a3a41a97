"""A random torch program gives torch's values and gradients when it is fused, or raises `CannotFuse`.

`RANDOM_PROGRAM_EXAMPLES` sets the number of programs. The seed of each is its index.
"""

import os
from collections import Counter

import numpy as np
import pytest
import torch as th
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sb3_twotimescale.engines.fused.program import CannotFuse
from tests.engines.operator_templates import TEMPLATE_GROUPS
from tests.engines.program_generator import TORCH_ERRORS, ProgramGenerator
from tests.engines.test_rules import run_traced

EXAMPLE_COUNT = int(os.environ.get("RANDOM_PROGRAM_EXAMPLES", "1336"))
TEMPLATES = [template for group in TEMPLATE_GROUPS for template in group]
TOLERANCE = 1e-4
# The three lists below hold parts of operator names.
# The kernel may round a result of these even where torch's is a short binary fraction.
INEXACT_OPERATORS = [
    "mean",
    "var",
    "std",
    "norm",
    "tanh",
    "erf",
    "softmax",
    "gelu",
    "mish",
    "loss",
    "logsumexp",
    "addm",
]
# With an infinite or NaN operand, the result of these depends on the implementation, even within torch.
FINITE_ONLY_OPERATORS = ["_mean", "_norm", "addm", "loss", "pow", "elu_backward", "hardtanh_backward", "logit_backward"]
# The result of these depends on the sign of a zero in their last operand, which the kernel does not preserve.
RECIPROCAL_OPERATORS = ["div", "reciprocal", "rsqrt"]


def matches_operator(operator, name_parts):
    return any(part in operator.__name__ for part in name_parts)


def has_unspecified_result(operator, args, kwargs):
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, th.Tensor)]
    if kwargs.get("dtype") == th.int64 or matches_operator(operator, FINITE_ONLY_OPERATORS):
        return not all(tensor.isfinite().all() for tensor in tensors)
    return matches_operator(operator, RECIPROCAL_OPERATORS) and not th.as_tensor(args[-1]).all()


def is_outside_kernel_range(tensor):
    """Whether `tensor` has a denormal float32, or an integer that float32 may round."""
    magnitude = tensor.double().abs()
    if tensor.is_floating_point():
        return bool(((magnitude > 0) & (magnitude < th.finfo(th.float32).tiny)).any())
    return bool((magnitude > 2**24).any())


class RoundingNoiseMode(TorchDispatchMode):
    """Perturbs each rounded float32 result by a few ulp, to measure a program's sensitivity to rounding."""

    def __init__(self, seed):
        super().__init__()
        self.generator = th.Generator().manual_seed(seed)
        self.is_comparable = True

    def add_noise(self, tensor, is_inexact):
        is_rounded = (tensor.view(th.int32) % 256 != 0) | is_inexact
        noise = th.randn(tensor.shape, generator=self.generator) * is_rounded
        tensor.copy_(th.where(noise == 0, tensor, tensor * (1 + 3e-7 * noise) + 1e-7 * noise * is_inexact))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        self.is_comparable &= not has_unspecified_result(operator, args, kwargs)
        results = operator(*args, **kwargs)
        if operator.is_view or "empty" in operator.__name__:
            return results
        for result in tree_leaves(results):
            if isinstance(result, th.Tensor) and 0 not in result.stride() and not result._is_zerotensor():
                self.is_comparable &= not is_outside_kernel_range(result)
                if result.dtype == th.float32:
                    self.add_noise(result, matches_operator(operator, INEXACT_OPERATORS))
        return results


def convert_to_arrays(tensors):
    return [tensor.detach().double().numpy() for tensor in tensors]


def are_close(actual_arrays, expected_arrays, tolerance):
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        if actual.shape != expected.shape:
            return False
        if not np.allclose(actual, expected, rtol=tolerance, atol=tolerance * min(scale, 1e3), equal_nan=True):
            return False
    return True


def is_ill_conditioned(program, expected):
    """Whether rounding changes torch's own result, or the run leaves the range in which the kernel must match it."""
    for seed in range(12):
        with RoundingNoiseMode(seed) as mode:
            outputs = program.run(*program.copy_tensors())
        if not mode.is_comparable or not are_close(convert_to_arrays(outputs), expected, TOLERANCE / 2):
            return True
    return False


def classify_program(program):
    try:
        expected = convert_to_arrays(program.run(*program.copy_tensors()))
    except TORCH_ERRORS:
        return "invalid"
    inputs, parameters = program.copy_tensors()
    try:
        actual = run_traced(lambda *probes: program.run(probes, parameters), *inputs, live_tensors=parameters)
    except CannotFuse:
        return "refused"
    if are_close(actual, expected, TOLERANCE):
        return "equal"
    return "ill-conditioned" if is_ill_conditioned(program, expected) else "different"


def generate_program(seed):
    return ProgramGenerator(seed).generate_program(TEMPLATES[seed % len(TEMPLATES)])


@pytest.mark.filterwarnings("ignore")
def test_random_programs_match_torch_or_raise_cannot_fuse():
    counts = Counter()
    for seed in range(EXAMPLE_COUNT):
        program = generate_program(seed)
        outcome = classify_program(program)
        assert outcome != "different", f"the fused result differs from torch's for seed={seed}:\n{program}"
        counts[outcome] += 1
    assert counts["equal"] > 0.5 * EXAMPLE_COUNT, counts
    assert counts["ill-conditioned"] < 0.005 * EXAMPLE_COUNT, counts
