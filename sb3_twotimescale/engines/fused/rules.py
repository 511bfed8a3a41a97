"""The rules that lower torch's aten operators to instructions.

A rule takes an operator's arguments, with a ``Value`` for each tensor. An operator without a rule is lowered through
torch's decomposition.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch as th

from sb3_twotimescale.engines.fused.machine import INVALID_CLASS, INVALID_INDEX
from sb3_twotimescale.engines.fused.program import CannotFuse
from sb3_twotimescale.engines.fused.values import (
    Value,
    apply,
    concatenate,
    emit_range_check,
    matmul,
    reduce,
    replace_size,
    sample_uniform,
)

Dims = int | Sequence[int] | None
Rule = TypeVar("Rule", bound=Callable[..., Any])
Scalable = TypeVar("Scalable", Value, float)

FLOAT32_MAX = float(np.finfo(np.float32).max)
# Each of these operators is the formula of the same name.
FORMULA_OPERATORS = """
    mul maximum minimum lt le eq ne where abs floor trunc sqrt sin cos exp expm1 log log1p erf sigmoid tanh asinh
    tanh_backward relu threshold_backward
"""
RULES: dict[str, Callable[..., Any]] = {name: partial(apply, name) for name in FORMULA_OPERATORS.split()}


def register_rule(function: Rule) -> Rule:
    """Register the function ``aten_<name>`` as the rule of the operator ``<name>``."""
    RULES[function.__name__.removeprefix("aten_")] = function
    return function


def _scale(x: Scalable, factor: float) -> Scalable:
    return x if factor == 1 else x * factor


RULES |= {
    "add": lambda a, b, alpha=1: a + _scale(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scale(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _scale(a, alpha),
    "neg": lambda x: -x,
    "round": lambda x: apply("round", x),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "gt": lambda a, b: apply("lt", b, a),
    "ge": lambda a, b: apply("le", b, a),
    "isnan": lambda x: apply("ne", x, x),
    "logical_not": lambda x: apply("eq", x, 0),
    "logical_and": lambda a, b: apply("where", a, apply("ne", b, 0), 0),
    "logical_or": lambda a, b: apply("where", a, 1, apply("ne", b, 0)),
    "masked_fill": lambda x, mask, value: apply("where", mask, value, x),
    "clamp_min": lambda x, low: apply("maximum", x, low),
    "clamp_max": lambda x, high: apply("minimum", x, high),
    "leaky_relu": lambda x, slope=0.01: apply("leaky_relu", x, x, slope),
    "leaky_relu_backward": lambda grad, x, slope, _: apply("leaky_relu", grad, x, slope),
    "silu": lambda x: x * apply("sigmoid", x),
    "addcmul": lambda a, b, c, value=1: apply("addcmul", a, _scale(b, value), c),
    "mm": matmul,
    **dict.fromkeys(("sign", "sgn"), lambda x: apply("lt", 0, x) - apply("lt", x, 0)),
    **dict.fromkeys(("clone", "_to_copy", "convert_element_type"), lambda x, *_, **__: x),
    **dict.fromkeys(("copy", "fill"), lambda x, source, *_: x.like(source).expand(x.shape)),
}
BOOLEAN_RULES = {f"bitwise_{name}": RULES[f"logical_{name}"] for name in ("not", "and", "or")}


@register_rule
def aten_div(a: Value, b: Value | float, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return apply("floor_divide", a, b)
    return a / b if rounding_mode is None else apply("trunc", a / b)


@register_rule
def aten_pow(x: Value | float, exponent: Value | float) -> Value:
    if isinstance(x, Value) and not isinstance(exponent, Value) and exponent in (1, 2, 3):
        return x if exponent == 1 else x * aten_pow(x, exponent - 1)
    return apply("pow", x, exponent)


@register_rule
def aten_clamp(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    low = -math.inf if min is None else min
    high = math.inf if max is None else max
    return apply("clamp", x, low, high)


@register_rule
def aten_elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    if input_scale <= 0:  # the formula selects its branch by the sign of `x * input_scale`
        return apply("where", apply("lt", 0, x), x, apply("expm1", x * input_scale) * alpha) * scale
    return _scale(apply("elu", _scale(x, input_scale), alpha * input_scale), scale / input_scale)


@register_rule
def aten_addmm(bias: Value, left: Value, right: Value, beta: float = 1, alpha: float = 1) -> Value:
    return matmul(_scale(left, alpha), right, None if beta == 0 else _scale(bias, beta))


@register_rule
def aten_cat(values: Sequence[Value], dim: int = 0) -> Value:
    values = [value for value in values if value.size]
    return concatenate(values, dim % values[0].ndim)


@register_rule
def aten_stack(values: Sequence[Value], dim: int = 0) -> Value:
    return aten_cat([value.unsqueeze(dim) for value in values], dim)


@register_rule
def aten_slice_backward(grad: Value, shape: Sequence[int], dim: int, start: int, end: int, step: int) -> Value:
    if step != 1:
        raise CannotFuse(f"it differentiates a slice with step={step}, expected step=1")
    dim %= len(shape)
    start, end, _ = slice(start, end).indices(shape[dim])
    zeros = grad.like(0).expand(shape)
    return aten_cat([zeros.narrow(dim, 0, start), grad, zeros.narrow(dim, 0, shape[dim] - end)], dim)


@register_rule
def aten_select_backward(grad: Value, shape: Sequence[int], dim: int, index: int) -> Value:
    index %= shape[dim]
    return aten_slice_backward(grad.unsqueeze(dim), shape, dim, index, index + 1, step=1)


# Reductions


def _normalize_dims(x: Value, dim: Dims) -> list[int]:
    """Convert ``dim`` to a list of non-negative axes. None or an empty sequence selects all axes."""
    if x.ndim == 0:
        return []
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return [axis % x.ndim for axis in dims]


def _squeeze_axes(x: Value, axes: Sequence[int], keepdim: bool = False) -> Value:
    if keepdim:
        return x
    return x.permute([axis for axis in range(x.ndim) if axis not in axes])


def _reduce_dims(reducer: str, x: Value, dim: Dims, keepdim: bool) -> Value:
    axes = _normalize_dims(x, dim)
    for axis in x.get_axis_order():
        if axis in axes:
            x = reduce(reducer, axis, x)
    return _squeeze_axes(x, axes, keepdim)


@register_rule
def aten_sum(x: Value, dim: Dims = None, keepdim: bool = False, dtype: th.dtype | None = None) -> Value:
    return _reduce_dims("sum", x, dim, keepdim)


@register_rule
def aten_amax(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return _reduce_dims("max", x, dim, keepdim)


@register_rule
def aten_amin(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return -aten_amax(-x, dim, keepdim)


@register_rule
def aten_any(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return aten_amax(apply("ne", x, 0), dim, keepdim)


@register_rule
def aten_all(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return 1 - aten_amax(apply("eq", x, 0), dim, keepdim)


@register_rule
def aten_mean(x: Value, dim: Dims = None, keepdim: bool = False, dtype: th.dtype | None = None) -> Value:
    total = aten_sum(x, dim, keepdim)
    return _scale(total, total.size / x.size)


@register_rule
def aten_var(x: Value, dim: Dims = None, correction: float | None = None, keepdim: bool = False) -> Value:
    if correction is None:
        correction = 1
    deviations = x - aten_mean(x, dim, keepdim=True)
    total = aten_sum(deviations * deviations, dim, keepdim)
    sample_count = x.size / total.size
    return total / max(sample_count - correction, 0)


@register_rule
def aten_std(x: Value, dim: Dims = None, correction: float | None = None, keepdim: bool = False) -> Value:
    return apply("sqrt", aten_var(x, dim, correction, keepdim))


def _make_index_range(x: Value, axis: int, size: int) -> Value:
    """Create the constant ``arange(size)`` along ``axis``, with as many axes as ``x``."""
    shape = replace_size([1] * x.ndim, axis, size)
    return x.like(np.arange(size).reshape(shape))


def _find_max(x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    """The maximum along ``dim``, and the index of its first occurrence."""
    axis = dim % x.ndim
    x_max = reduce("max", axis, x)
    last_index = x.shape[axis] - 1
    reversed_indices = x.like(last_index - _make_index_range(x, axis, x.shape[axis]).to_numpy())
    indices = last_index - reduce("max_if_equal", axis, x, x_max, reversed_indices)
    return _squeeze_axes(x_max, [axis], keepdim), _squeeze_axes(indices, [axis], keepdim)


@register_rule
def aten_max(x: Value, dim: int | Value | None = None, keepdim: bool = False) -> Value | tuple[Value, Value]:
    """The overloads ``max(x)``, ``max(x, other)`` and ``max(x, dim, keepdim)``."""
    if dim is None:
        return aten_amax(x)
    if isinstance(dim, Value):
        return apply("maximum", x, dim)
    return _find_max(x, dim, keepdim)


@register_rule
def aten_min(x: Value, dim: int | Value | None = None, keepdim: bool = False) -> Value | tuple[Value, Value]:
    result = aten_max(-x, -dim if isinstance(dim, Value) else dim, keepdim)
    if isinstance(result, tuple):
        negated_min, indices = result
        return -negated_min, indices
    return -result


@register_rule
def aten_argmax(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    if dim is None:
        _, indices = _find_max(x.reshape([x.size]), 0)
    else:
        _, indices = _find_max(x, dim, keepdim)
    return indices


@register_rule
def aten_argmin(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return aten_argmax(-x, dim, keepdim)


@register_rule
def aten_logsumexp(x: Value, dim: Dims, keepdim: bool = False) -> Value:
    shift = apply("clamp", aten_amax(x, dim, keepdim=True), -FLOAT32_MAX, FLOAT32_MAX)
    total = aten_sum(apply("exp", x - shift), dim, keepdim=True)
    return _squeeze_axes(apply("log", total) + shift, _normalize_dims(x, dim), keepdim)


@register_rule
def aten__softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    weights = apply("exp", x - aten_amax(x, dim, keepdim=True))
    return weights / aten_sum(weights, dim, keepdim=True)


@register_rule
def aten__log_softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    shifted = x - aten_amax(x, dim, keepdim=True)
    return shifted - apply("log", aten_sum(apply("exp", shifted), dim, keepdim=True))


# Indexing. An index is compared with every position along its axis, so no address depends on the data.


def encode_one_hot(class_indices: Value, class_count: int) -> Value:
    emit_range_check(class_indices, class_count, INVALID_CLASS)
    result = apply("eq", class_indices.unsqueeze(-1), np.arange(class_count))
    sample_count = class_indices.size
    is_vector = sample_count in class_indices.shape
    if is_vector and (sample_count == 1 or result.strides[-1] == sample_count):
        result.block.class_indices = class_indices.reshape([sample_count])
    return result


def _crop(x: Value, shape: Sequence[int]) -> Value:
    """The first ``shape[axis]`` entries of ``x`` along each axis."""
    for axis, size in enumerate(shape):
        x = x.narrow(axis, 0, size)
    return x


@register_rule
def aten_gather(x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    axis = dim % x.ndim
    axis_size = x.shape[axis]
    emit_range_check(index, axis_size, INVALID_INDEX)
    candidates = _crop(x, replace_size(index.shape, axis, axis_size)).unsqueeze(axis)
    positions = _make_index_range(candidates, axis + 1, axis_size)
    gathered = reduce("sum_if_equal", axis + 1, index.unsqueeze(axis + 1), positions, candidates)
    return _squeeze_axes(gathered, [axis + 1])


@register_rule
def aten_scatter_add(x: Value, dim: int, index: Value, source: Value) -> Value:
    axis = dim % x.ndim
    if any(index.shape[other_axis] != x.shape[other_axis] for other_axis in range(x.ndim) if other_axis != axis):
        raise CannotFuse(
            f"`scatter_add` has an index of shape {index.shape}, expected {x.shape} except along dim={dim}"
        )
    emit_range_check(index, x.shape[axis], INVALID_INDEX)
    source = _crop(source, index.shape).unsqueeze(axis + 1)
    index = index.unsqueeze(axis + 1)
    positions = _make_index_range(index, axis + 1, x.shape[axis])
    scattered = aten_sum(apply("select_if_equal", index, positions, source), axis)
    return scattered if x.is_constant_zero() else x + scattered


@register_rule
def aten_scatter(x: Value, dim: int, index: Value, source: Value | float) -> Value:
    axis = dim % x.ndim
    expected_shape = replace_size(x.shape, axis, 1)
    if index.shape != expected_shape:
        raise CannotFuse(f"`scatter` has an index of shape {index.shape}, expected {expected_shape}")
    emit_range_check(index, x.shape[axis], INVALID_INDEX)
    if isinstance(source, Value):
        source = _crop(source, index.shape)
    is_selected = apply("eq", index, _make_index_range(x, axis, x.shape[axis]))
    return apply("where", is_selected, source, x)


def _to_gather_index(x: Value, indices: Sequence[Value | None]) -> Value:
    """Convert the ``indices`` of ``x[arange(len(x)), columns]`` to an index for ``gather`` along axis 1."""
    rows, columns = indices if len(indices) == 2 else (None, None)
    is_arange = rows is not None and rows.block.is_constant and np.array_equal(rows.to_numpy(), np.arange(x.shape[0]))
    if not is_arange or columns is None or columns.shape != x.shape[:1]:
        raise CannotFuse("it indexes with tensors, other than as `x[arange(len(x)), columns]`")
    columns = apply("addcmul", columns, apply("lt", columns, 0), x.shape[1])  # wrap negative indices
    for _ in x.shape[1:]:
        columns = columns.unsqueeze(-1)
    return columns.expand(replace_size(x.shape, 1, 1))


@register_rule
def aten_index(x: Value, indices: Sequence[Value | None]) -> Value:
    return _squeeze_axes(aten_gather(x, 1, _to_gather_index(x, indices)), [1])


@register_rule
def aten_index_put(x: Value, indices: Sequence[Value | None], source: Value, accumulate: bool = False) -> Value:
    index = _to_gather_index(x, indices)
    source = source.expand(_squeeze_axes(index, [1]).shape).unsqueeze(1)
    if accumulate:
        return aten_scatter_add(x, 1, index, source)
    return aten_scatter(x, 1, index, source)


# Layer normalisation over the last axis. On a matrix, group normalisation with one group is equivalent.


@register_rule
def aten_native_layer_norm(
    x: Value, normalized_shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, ...]:
    if len(normalized_shape) != 1:
        raise CannotFuse(f"`layer_norm` has normalized_shape={tuple(normalized_shape)}, expected one axis")
    mean = aten_mean(x, -1, keepdim=True)
    squared_distance = reduce("squared_distance", x.ndim - 1, x, mean)
    inverse_std = 1 / apply("sqrt", apply("addcmul", eps, squared_distance, 1 / x.shape[-1]))
    output = apply("standardize", x, mean, inverse_std)
    inverse_std.block.normalized_output = output
    if weight is not None:
        output = output * weight if bias is None else apply("addcmul", bias, output, weight)
    elif bias is not None:
        output = output + bias
    return output, mean, inverse_std


@register_rule
def aten_native_layer_norm_backward(
    grad: Value,
    x: Value,
    normalized_shape: Sequence[int],
    mean: Value,
    inverse_std: Value,
    weight: Value | None,
    *_: object,
) -> tuple[Value, ...]:
    """The gradients with respect to ``x``, the weight and the bias."""
    last_axis = x.ndim - 1
    normalized = inverse_std.block.normalized_output
    if normalized is None or not normalized.block.is_temporary:  # a gradient's block is modified by clipping
        normalized = apply("standardize", x, mean, inverse_std)
    normalized_grad = grad if weight is None else grad * weight
    projection_factor = reduce("dot", last_axis, normalized_grad, normalized) * (-1 / x.shape[-1])
    projected_grad = apply("addcmul", normalized_grad, normalized, projection_factor)
    x_grad = apply("standardize", projected_grad, aten_mean(normalized_grad, -1, keepdim=True), inverse_std)
    batch_axes = list(range(last_axis))
    if not batch_axes:
        return x_grad, grad * normalized, grad
    return x_grad, aten_sum(grad * normalized, batch_axes), aten_sum(grad, batch_axes)


@register_rule
def aten_native_group_norm(
    x: Value, weight: Value | None, bias: Value | None, *sizes_and_eps: float
) -> tuple[Value, ...]:
    *_, group_count, eps = sizes_and_eps
    if x.ndim != 2 or group_count != 1:
        raise CannotFuse(
            f"`group_norm` has num_groups={group_count} and an input of shape {x.shape}, expected 1 and a matrix"
        )
    return aten_native_layer_norm(x, x.shape[1:], weight, bias, eps)


@register_rule
def aten_native_group_norm_backward(
    grad: Value, x: Value, mean: Value, inverse_std: Value, weight: Value | None, *_: object
) -> tuple[Value, ...]:
    return aten_native_layer_norm_backward(grad, x, x.shape[1:], mean, inverse_std, weight)


# Random sampling. Each rule takes a value with the shape of the result, or the parameters of the distribution.


def _sample_uniform_like(x: Value) -> Value:
    return sample_uniform(x.program, x.shape)


def _standard_normal(x: Value) -> Value:
    """Sample standard normal noise with the shape of ``x``, by the Box-Muller transform."""
    radius_sample = _sample_uniform_like(x)
    angle_sample = _sample_uniform_like(x)
    radius = apply("sqrt", apply("log", radius_sample) * -2)
    return radius * apply("cos", angle_sample * (2 * math.pi))


def _sample_multinomial(probabilities: Value, num_samples: int, replacement: bool = False) -> Value:
    """Gumbel-max sampling: argmax(probabilities / Exp(1))."""
    if num_samples != 1:
        raise CannotFuse(f"`multinomial` has num_samples={num_samples}, expected 1")
    exponential_noise = -apply("log", _sample_uniform_like(probabilities))
    return aten_argmax(probabilities / exponential_noise, -1, keepdim=True)


NOISE_RULES: dict[str, Callable[..., Value]] = {
    "multinomial": _sample_multinomial,
    "normal_": lambda x, mean=0, std=1: apply("addcmul", mean, _standard_normal(x), std),
    "uniform_": lambda x, low=0, high=1: apply("addcmul", low, _sample_uniform_like(x), high - low),
    "bernoulli": lambda p: apply("lt", _sample_uniform_like(p), p),
    "bernoulli_": lambda x, p=0.5: apply("lt", _sample_uniform_like(x), p),
}
