"""Traced programs match torch: each operator and its gradient, in both layouts and at unaligned sizes."""

import math
from unittest import mock

import numpy as np
import pytest
import torch as th
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from sb3_twotimescale.engines.fused import machine
from sb3_twotimescale.engines.fused.instructions import GATHER, SCATTER
from sb3_twotimescale.engines.fused.program import CannotFuse, Program
from sb3_twotimescale.engines.fused.tracing import Tracer
from sb3_twotimescale.engines.fused.values import Value
from sb3_twotimescale.engines.losses import quantile_huber_loss
from sb3_twotimescale.engines.randomness import Stream


def run_traced(function, *inputs, live_tensors=()):
    """Trace ``function`` on zeros, run the program on ``inputs``, and return its outputs."""
    tracer = Tracer(live_tensors)
    program = tracer.program
    placeholders = [th.zeros_like(tensor) for tensor in inputs]
    for placeholder, tensor in zip(placeholders, inputs, strict=True):
        value = Value.make_persistent(program, tensor.shape)
        value.to_numpy()[...] = tensor.numpy()
        tracer.bind(placeholder, value)
    with tracer.record():
        results = function(*placeholders)
    outputs = [Value.make_persistent(program, result.shape) for result in results]
    for output, result in zip(outputs, results, strict=True):
        output.assign(tracer.get_value(result))
    program.finalize()
    stream = Stream(0)
    status = machine.run_program(program.code, stream.handle, machine.EMPTY_ARRAY, machine.EMPTY_ARRAY)
    assert status == machine.DONE
    return [output.to_numpy() for output in outputs]


def make_row_indices(x):
    return th.arange(len(x))


# Each takes x and y of shape (batch_size, width), and a column i of indices below width.
CASES = {
    "arithmetic": lambda x, y, i: (2 - x) * y / (y.abs() + 1) - th.add(x, y, alpha=3) + (-x).sub(y, alpha=2),
    "powers": lambda x, y, i: x**2 + x**3 + (x.abs() + 1) ** 0.3 + 2**y + (y.square() + 1).rsqrt() + x.exp().sqrt(),
    "logarithms": lambda x, y, i: (x.abs() + 0.1).log() + y.abs().log1p() + x.expm1() + (y.exp() + 1).reciprocal(),
    "trigonometry and rounding": lambda x, y, i: (
        x.sin() * y.cos() + x.erf() + x.sign() + y.floor() + y.round() + (3 * x).long()
    ),
    "clamping": lambda x, y, i: x.clamp(-0.5, 0.3) + x.clamp(min=y) + th.min(x, y) * th.max(x, y) + y.clamp_max(0),
    "logic": lambda x, y, i: th.where((x > y) & ~(y >= 0) | (x <= -1), x, y).masked_fill(x < 0.2, 2) * (x != y).float(),
    "relus": lambda x, y, i: F.relu(x) + F.leaky_relu(y, 0.2) + F.elu(x, 0.7) + F.selu(y) + F.celu(x, 2) + F.relu6(y),
    "smooth activations": lambda x, y, i: (
        F.silu(x) + F.gelu(y) + F.gelu(x, approximate="tanh") + F.softplus(y) + F.mish(x)
    ),
    "sigmoids": lambda x, y, i: x.tanh() * y.sigmoid() + F.logsigmoid(x),
    "asinh": lambda x, y, i: (100 * x).asinh() + th.arcsinh(y) + (y.detach() * 2).asinh_(),
    "in place": lambda x, y, i: F.relu(x * 2, inplace=True) + (y + 1).mul_(x.detach()).add_(1),
    "sums": lambda x, y, i: x.sum(0) + x.sum(1, keepdim=True) * y.mean() + y.mean(-1)[:, None],
    "variance and norm": lambda x, y, i: (
        x.var(1, correction=0, keepdim=True) + th.cat([x, y]).std() + (x + 9).norm(dim=0)
    ),
    "min and max": lambda x, y, i: x.max(1)[0] + y.min(1).values + x.amax(1) + y.max() + x.argmax(1) + y.argmin(-1),
    "softmax": lambda x, y, i: x.softmax(1) * y.log_softmax(-1) + x.logsumexp(1, keepdim=True) + y.softmax(0),
    "gather": lambda x, y, i: x.gather(1, i) * y.gather(1, th.cat([i, i, 0 * i], 1)),
    "index": lambda x, y, i: x[make_row_indices(x), i[:, 0]] * y[make_row_indices(y), i.flatten() - y.shape[1]],
    "one hot": lambda x, y, i: x * F.one_hot(i.flatten(), x.shape[1]) + y.scatter(1, i, 2.0),
    "stack and slice": lambda x, y, i: (
        th.stack([x, y], 1).unbind(1)[1] * th.cat([x, y], 1)[:, 1 : 1 + x.shape[1]] + x[0]
    ),
    "reshapes": lambda x, y, i: (x.flatten() * y.t().reshape(-1)).view(x.shape).t().contiguous().unsqueeze(0),
    "broadcasting": lambda x, y, i: (x[:, :, None] - y[:, None, :]).abs().mean((0, 2)),
    "matmul": lambda x, y, i: (x @ y.t()).tanh() @ x + (y.t() @ x).sum(0),
    "losses": lambda x, y, i: (
        F.mse_loss(x, y) + F.huber_loss(x, y, delta=0.5) + F.smooth_l1_loss(y, x) + F.l1_loss(x, y)
    ),
    "binary cross entropy": lambda x, y, i: F.binary_cross_entropy_with_logits(
        x, y.sigmoid().detach(), reduction="none"
    ),
    "layer norm": lambda x, y, i: F.layer_norm(x, x.shape[1:], y[0], y[-1], 0.1) + F.layer_norm(y, x.shape[1:], eps=1),
    "group norm": lambda x, y, i: F.group_norm(th.cat([x, y], 1), 1, eps=0.1),
    "quantiles": lambda x, y, i: quantile_huber_loss(x, th.cat([y, 2 * y], 1)),
}


@pytest.mark.parametrize("case", CASES)
@settings(max_examples=6)
@given(
    batch_size=st.sampled_from([1, 2, 5, 16, 33]), width=st.sampled_from([1, 2, 3, 17]), has_same_layout=st.booleans()
)
def test_operators_and_gradients_match_torch(case, batch_size, width, has_same_layout):
    th.manual_seed(batch_size + width)
    layer = th.nn.Linear(3, width)
    row_major_parameter = th.nn.Parameter(th.randn(batch_size, width))
    loss_weights = th.randn(2000)
    parameters = [*layer.parameters(), row_major_parameter]

    def compute_outputs(features, indices):
        x = layer(features)  # the output of a layer has the batch axis innermost
        y = x.cos() * 2 if has_same_layout else row_major_parameter
        result = CASES[case](x, y, indices)
        loss = (result.flatten() * loss_weights[: result.numel()]).sum() + row_major_parameter.sum()
        return result, *th.autograd.grad(loss, parameters)

    inputs = (th.randn(batch_size, 3), th.randint(width, (batch_size, 1)))
    actual_outputs = run_traced(compute_outputs, *inputs, live_tensors=[*parameters, loss_weights])
    for actual, expected in zip(actual_outputs, compute_outputs(*inputs), strict=True):
        scale = max(expected.abs().max().item(), 1)
        np.testing.assert_allclose(actual, expected.detach(), rtol=1e-4, atol=2e-5 * scale)


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 140), st.booleans())
def test_linear_layers_match_torch_at_any_size(input_size, hidden_size, batch_size, has_bias):
    layers = th.nn.Sequential(
        th.nn.Linear(input_size, hidden_size, has_bias), th.nn.Linear(hidden_size, input_size, has_bias)
    )

    def compute_outputs(x):
        y = layers(x)
        return y, *th.autograd.grad(y.square().mean(), list(layers.parameters()))

    x = th.randn(batch_size, input_size)
    actual_outputs = run_traced(compute_outputs, x, live_tensors=layers.parameters())
    for actual, expected in zip(actual_outputs, compute_outputs(x), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf"])
def test_math_function_is_accurate_over_float32_range(name):
    magnitudes = np.logspace(-30, 38, 1000)
    special_values = [0, math.inf, -math.inf, math.nan]
    arguments = np.concatenate([np.linspace(-90, 90, 4001), magnitudes, -magnitudes, special_values])
    x = th.tensor(arguments, dtype=th.float32)
    (actual,) = run_traced(lambda x: [getattr(x, name)()], x)
    expected = getattr(x.double(), name)().float()
    np.testing.assert_allclose(actual, expected, rtol=6e-7, atol=6e-7 if name == "erf" else 1e-37)


def test_asinh_is_odd_and_within_4_ulp():
    bit_patterns = np.arange(0x00800000, 0x7F800000, 4099, dtype=np.int32)  # all binades of normal float32
    special_values = np.float32([np.finfo(np.float32).max, 0, math.inf, math.nan])
    x = np.concatenate([bit_patterns.view(np.float32), special_values])
    positive, negative = run_traced(lambda x: [x.asinh(), (-x).asinh()], th.from_numpy(x))
    np.testing.assert_array_max_ulp(positive[:-3], np.arcsinh(x[:-3].astype(float)).astype(np.float32), maxulp=4)
    np.testing.assert_array_equal(positive[-3:], special_values[1:])
    np.testing.assert_array_equal(negative, -positive)


def test_random_operators_sample_expected_distributions():
    probabilities = th.tensor([[0.2, 0.0, 0.5, 0.3]]).repeat(20_000, 1)

    def sample_noise(p):
        return th.multinomial(p, 1), th.bernoulli(p), th.randn_like(p), th.rand(20_000), F.dropout(p, 0.25)

    rng_state = th.get_rng_state()
    class_indices, bernoulli, normal, uniform, dropout = run_traced(sample_noise, probabilities)
    assert th.equal(rng_state, th.get_rng_state())
    for frequencies in (np.bincount(class_indices[:, 0].astype(int)) / 20_000, bernoulli.mean(0), dropout.mean(0)):
        np.testing.assert_allclose(frequencies, probabilities[0], atol=0.012)
        assert frequencies[1] == 0
    np.testing.assert_allclose(np.quantile(normal, [0.023, 0.5, 0.841]), [-2, 0, 1], atol=0.03)
    np.testing.assert_allclose(np.quantile(uniform, [0.1, 0.9]), [0.1, 0.9], atol=0.01)


def write_through_view(x):
    y = x * 2
    y[0] = 0
    return y


EXTERNAL_TENSOR = th.ones(3)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * x.sum().item(), "Python number"),
        (lambda x: x if x.sum() > 0 else -x, "Python number"),
        (lambda x: th.as_tensor(x.numpy() + 1), "Tensor.numpy"),
        (lambda x: x.sort()[0], "aten.sort"),
        (lambda x: x.double().exp(), "float64"),
        (lambda x: x[x > 0], "indexes with a mask"),
        (lambda x: x[x.long()], "indexes with tensors"),
        (lambda x: x * EXTERNAL_TENSOR, "outside the trace"),
        (write_through_view, "another view"),
    ],
)
def test_untraceable_function_raises_cannot_fuse(function, reason):
    with pytest.raises(CannotFuse, match=reason):
        run_traced(lambda x: [function(x)], th.ones(3))


@settings(max_examples=15)
@given(st.integers(1, 40), st.integers(32, 70), st.integers(1, 20))
def test_linear_layer_on_one_hot_input_uses_gather_and_scatter(batch_size, class_count, width):
    layer = th.nn.Linear(class_count, width)
    class_indices = th.randint(class_count, (batch_size, 1))

    def compute_outputs(indices):
        outputs = layer(F.one_hot(indices.long(), class_count).float().flatten(1))
        return [outputs, *th.autograd.grad(outputs.square().sum(), [*layer.parameters()])]

    with mock.patch.object(Program, "emit", autospec=True, side_effect=Program.emit) as emit:
        actual_outputs = run_traced(compute_outputs, class_indices.float(), live_tensors=layer.parameters())
    for actual, expected in zip(actual_outputs, compute_outputs(class_indices), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)
    if min(batch_size, width) > 1:
        emitted_opcodes = {call.args[1] for call in emit.call_args_list}
        assert {GATHER, SCATTER} <= emitted_opcodes
