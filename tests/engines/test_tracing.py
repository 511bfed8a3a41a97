"""Cases in which a trace can differ from torch without an error: each matches torch or raises `CannotFuse`."""

import copy
import math
import pickle
from collections import deque
from contextlib import suppress

import numpy as np
import pytest
import torch as th
from torch.nn import functional as F

from sb3_twotimescale import TwoTimescaleDQN
from sb3_twotimescale.engines.fused.program import CannotFuse
from sb3_twotimescale.engines.losses import Loss, quantile_huber_loss
from tests.engines.program_generator import compute_gradients, set_item
from tests.engines.test_rules import run_traced
from tests.support import more, small, weights

pytestmark = pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")

X = th.tensor([[1.0, -0.75, 2.5], [0.5, 3.0, -1.0], [0.0, 1.75, -2.25]])
INDEX = th.tensor([[2], [0], [1]])
BATCH_NORM = th.nn.BatchNorm1d(3).eval().requires_grad_(False)
EXTERNAL_SCALAR = th.zeros(())


@th.library.custom_op("test_tracing::relu", mutates_args=())
def call_custom_relu(x: th.Tensor) -> th.Tensor:
    return x + 1


def write_to_out_argument(x, index):
    result = th.zeros(3, 3)
    th.add(x.detach(), 1, out=result)
    return result * x


def suppress_cannot_fuse(x, index):
    with suppress(Exception):
        return x * x.sum().item()
    return x


# Each takes a matrix x that requires gradients, and a column of indices.
FUSED_CASES = {
    "scatter with a wider source": lambda x, index: (2 * x).scatter(1, index, x.detach().exp()),
    "scatter_add with a wider source": lambda x, index: x.scatter_add(1, index, x.detach().exp()),
    "floor division": lambda x, index: x.div(0.1, rounding_mode="floor"),
    "floor division by infinity": lambda x, index: x.detach().div(math.inf, rounding_mode="floor"),
    "floor division of integers": lambda x, index: (index - 1).div(2, rounding_mode="floor"),
    "masked_fill of integers": lambda x, index: index.masked_fill(index > 0, 2.7),
    "masked_fill of bools": lambda x, index: (x > 0).masked_fill(x < 0, -0.5),
    "scatter into integers": lambda x, index: x.long().scatter(1, index, 0.5),
    "fill of integers": lambda x, index: index.clone().fill_(x.detach()[0, 2]),
    "sum as int64": lambda x, index: x.detach().sum(1, dtype=th.long),
    "sum as bool": lambda x, index: x.detach().sum(1, dtype=th.bool),
    "addition of bools with alpha": lambda x, index: (x > 0).add(x > 1, alpha=-1),
    "accumulation of bools": lambda x, index: (x > 0).scatter_add(1, index, index >= 0),
    "negative integer exponent": lambda x, index: x.long() ** (index - 2),
    "integer addcmul": lambda x, index: index.addcmul(index, index, value=1.5),
    "addmm with beta=0": lambda x, index: th.addmm(x.detach().log(), x, x, beta=0),
    "elu with a negative input scale": lambda x, index: th.ops.aten.elu(x.detach(), 0.5, 2, -0.5),
    "layer_norm with only a bias": lambda x, index: F.layer_norm(x, (3,), None, x[0]),
    "group_norm with only a bias": lambda x, index: F.group_norm(x.detach(), 1, None, x[0].detach()),
    "batch_norm in evaluation mode": lambda x, index: BATCH_NORM(x.detach()),
    "logsumexp of the lowest float": lambda x, index: (x.detach() + th.finfo().min).logsumexp(1),
    "argmax with NaN": lambda x, index: x.log().argmax(1),
    "clamp with a NaN bound": lambda x, index: x.detach().clamp(min=x.detach().log()),
    "smallest normal constant": lambda x, index: (x.detach().abs() + th.finfo().tiny).log(),
    "large integer in float arithmetic": lambda x, index: x.masked_fill(x < 0, -(10**9)) + index / 10**9,
    "view of an empty view": lambda x, index: th.cat([x[:, :0].detach(), x], 1),
    "write to an empty view": lambda x, index: set_item(2 * x.detach(), np.s_[3:], 1.0),
    "out argument": write_to_out_argument,
    "assignment to itself": lambda x, index: set_item(y := 2 * x.detach(), np.s_[:], y),
    "broadcast quantiles": lambda x, index: quantile_huber_loss(x[:1], x),
    "reflected operator": lambda x, index: (x.sum() + Loss(x.square().sum())).value,
    "tensor of a list": lambda x, index: x * th.tensor([x[0, 0], 0.5, index[0, 0]]),
    "tensor of a deque": lambda x, index: x * th.tensor(deque(x[0])),
    "as_tensor of nested tuples": lambda x, index: th.as_tensor(((x.max(), 1), (2, x.min())), dtype=th.float32),
    "asarray of a list": lambda x, index: th.asarray([index[0, 0], index[2, 0]]),
    "new_tensor of a list": lambda x, index: x.new_tensor(data=[row.sum() for row in x]),
    "new of a list": lambda x, index: x.new([x.max(), x.min()]),
    "Tensor of constants": lambda x, index: x * th.Tensor([1, 2, 3]),
}
UNSUPPORTED_CASES = {
    "denormal scalar": (lambda x, index: (x.abs() + 1e-38).log(), "denormal"),
    "denormal tensor": (lambda x, index: x.clamp(min=th.full((3,), 1e-40)).log(), "denormal"),
    "large integer scalar": (lambda x, index: index + 2**24, "magnitude 16777216"),
    "large integer tensor": (lambda x, index: index * th.tensor([2**24 + 1]), "magnitude 16777216"),
    "large integer exponent": (lambda x, index: x ** (2**24 + 1), "magnitude 16777217"),
    "comparison with a large integer": (lambda x, index: index == 2**24 + 1, "magnitude 16777217"),
    "comparison in float64": (lambda x, index: x == th.full((3,), 0.1, dtype=th.float64), "compares in torch.float64"),
    "comparison in uint8": (lambda x, index: th.ones(3, dtype=th.uint8) > -index[0, 0], "compares in torch.uint8"),
    "bitwise_and with an integer": (lambda x, index: (x > 0) & 2, "bitwise_and"),
    "threshold of integers": (lambda x, index: F.threshold(index, -0.5, 7), "fractional value -0.5"),
    "mask as column index": (lambda x, index: x[th.arange(3), th.ones(3, dtype=th.bool)], "indexes with a mask"),
    "overlapping operands": (lambda x, index: (y := x.detach() * 2)[:, 1:].add_(y[:, :-1]), "overlaps"),
    "overlapping destination": (lambda x, index: (x.detach() * 2).unfold(1, 2, 1).add_(1), "overlaps"),
    "overlapping select_scatter": (lambda x, index: x.unfold(1, 2, 1).select_scatter(x[:, 1:], 2, 0), "overlaps"),
    "write to an external scalar": (lambda x, index: x * EXTERNAL_SCALAR.add_(1), "in place"),
    "write to a view of an external scalar": (lambda x, index: x * EXTERNAL_SCALAR.view(1).add_(1), "in place"),
    "custom operator named as a rule": (lambda x, index: call_custom_relu(x.detach()), "test_tracing.relu"),
    "second derivative of the quantile loss": (
        lambda x, index: th.autograd.grad(quantile_huber_loss(x, -x).sum(), x, create_graph=True)[0],
        "create_graph",
    ),
    "Tensor of a list": (lambda x, index: th.Tensor([x.max(), 1.0]), "Python number"),
    "LongTensor of a list": (lambda x, index: th.LongTensor([index.max()]), "Python number"),
    "BoolTensor of a list": (lambda x, index: th.BoolTensor([index.any()]), "Python number"),
    "float": (lambda x, index: x * float(x.max()), "Python number"),
    "math function": (lambda x, index: x * math.exp(x.max()), "Python number"),
    "string formatting": (lambda x, index: x * len(f"{x}"), "Python number"),
    "suppressed CannotFuse": (suppress_cannot_fuse, "Python number"),
    "NumPy array of a list": (lambda x, index: th.as_tensor(np.array([index.max()])), "Tensor.__array__"),
    "apply_": (lambda x, index: (x.detach() * 2).apply_(math.exp), "Tensor.apply_"),
    "pickle": (lambda x, index: pickle.loads(pickle.dumps(index)), "Tensor."),
    "deepcopy": (lambda x, index: copy.deepcopy(index), "outside the trace"),
    "index list": (lambda x, index: x[:, [index[0, 0], 1]], "list that contains a traced scalar"),
    "tensor_split": (lambda x, index: x.tensor_split(index[0])[1].sum(), "tensor_split"),
    "tensordot": (lambda x, index: th.tensordot(x, x, dims=index[1:]), "tensordot"),
}


def run_case(function, is_traced):
    """The result of `function`, then its gradient if it has one."""
    weight = th.ones((), requires_grad=True)

    def compute_outputs(x, index):
        result = function(x * weight, index)
        return [result, *compute_gradients([result], [weight], int(result.requires_grad))]

    if is_traced:
        return run_traced(
            compute_outputs, X, INDEX, live_tensors=[weight, *BATCH_NORM.parameters(), *BATCH_NORM.buffers()]
        )
    return [output.detach().float().numpy() for output in compute_outputs(X, INDEX)]


@pytest.mark.parametrize("case", FUSED_CASES)
def test_fused_case_matches_torch(case):
    actual_outputs = run_case(FUSED_CASES[case], is_traced=True)
    expected_outputs = run_case(FUSED_CASES[case], is_traced=False)
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("case", UNSUPPORTED_CASES)
def test_unsupported_case_raises_cannot_fuse(case):
    function, reason = UNSUPPORTED_CASES[case]
    with pytest.raises(CannotFuse, match=reason):
        run_case(function, is_traced=True)


@pytest.mark.parametrize(("dtype", "threshold"), [(th.uint8, -1), (th.float16, 0.3), (th.float64, 0.1)])
def test_comparison_of_input_with_unrepresentable_scalar_raises_cannot_fuse(dtype, threshold):
    with pytest.raises(CannotFuse, match=f"compares in {dtype}"):
        run_traced(lambda x: [x > threshold], th.ones(3, dtype=dtype))


class SettingInListDQN(TwoTimescaleDQN):
    first_action_weight = 0.3

    def compute_loss(self, batch):
        action_weights = th.tensor([self.first_action_weight, 1.0])
        return (self.q_net(batch.observations) * action_weights).mean() + super().compute_loss(batch)


class LegacyConstructorDQN(SettingInListDQN):
    def compute_loss(self, batch):
        return super().compute_loss(batch) * th.Tensor([self.first_action_weight])[0]


class TargetsInListDQN(TwoTimescaleDQN):
    def compute_loss(self, batch):
        targets = th.tensor([1 + row.max() for row in self.q_net_target(batch.next_observations)])
        return F.mse_loss(self.q_net(batch.observations)[:, 0], targets)


@pytest.mark.parametrize("algorithm_class", [SettingInListDQN, LegacyConstructorDQN, TargetsInListDQN])
def test_loss_that_builds_tensor_from_list_matches_torch_engine(algorithm_class):
    final_weights = []
    for engine in ("fused", "torch"):
        policy_kwargs = {"optimizer_class": th.optim.SGD}
        model = small(algorithm_class, engine=engine, learning_rate=0.05, policy_kwargs=policy_kwargs).learn(32)
        model.first_action_weight = 0.9
        final_weights.append(weights(more(model, 8)))
    np.testing.assert_allclose(*final_weights, atol=1e-5)
