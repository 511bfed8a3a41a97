"""The elementwise formulas and the reducers of the interpreter.

Each takes up to three inputs. Booleans are stored as 0 and 1. The math functions have the same names as in torch.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sb3_twotimescale.engines.fused.lanes import Lanes

Formula = Callable[..., Lanes]

LN2_HIGH = 0.693359375  # ln 2 = LN2_HIGH + LN2_LOW, where multiples of LN2_HIGH are exact in float32
LN2_LOW = math.log(2) - LN2_HIGH


def evaluate_polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    """Horner's method. ``coefficients`` starts with the constant term."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _reduce_exp_argument(x: Lanes) -> tuple[Lanes, Lanes]:
    """Range reduction: return n and eʳ − 1, where x = n ln 2 + r."""
    x = x.clip(-100, 100)
    n = (x * (1 / math.log(2))).math("rint")
    r = x - n * LN2_HIGH - n * LN2_LOW
    taylor_coefficients = [1 / math.factorial(k) for k in range(1, 8)]
    return n, r * evaluate_polynomial(r, taylor_coefficients)


def exp(x: Lanes) -> Lanes:
    n, expm1_r = _reduce_exp_argument(x)
    n = n.is_equal(n).select(n, 0)  # replace NaN by 0
    half_n = (n * 0.5).math("floor")  # 2ⁿ has two factors, so that the product overflows and underflows where eˣ does
    is_underflow = x < -100
    result = (expm1_r + 1) * half_n.compute_power_of_two() * (n - half_n).compute_power_of_two()
    return is_underflow.select(0, result)


def expm1(x: Lanes) -> Lanes:
    n, expm1_r = _reduce_exp_argument(x)
    return n.is_equal(0).select(expm1_r, exp(x) - 1)


def log(x: Lanes) -> Lanes:
    """With x = 2ⁿ m and m in [1/√2, √2], ln m = 2 artanh(s), where s = (m − 1) / (m + 1)."""
    n = (x * math.sqrt(2)).extract_exponent().clip(-126, 128)
    half_n = (n * 0.5).math("floor")
    m = x * (-half_n).compute_power_of_two() * (half_n - n).compute_power_of_two()
    s = (m - 1) / (m + 1)
    result = s * evaluate_polynomial(s * s, [2 / k for k in (1, 3, 5, 7, 9)]) + n * LN2_LOW + n * LN2_HIGH
    is_positive = x > 0
    positive_result = x.is_equal(math.inf).select(x, result)
    nonpositive_result = x.is_equal(0).select(-math.inf, math.nan)
    return is_positive.select(positive_result, nonpositive_result)


def log1p(x: Lanes) -> Lanes:
    """The factor x / ((1 + x) − 1) compensates for the rounding error of 1 + x."""
    total = x + 1
    is_result_x = total.is_equal(1) | total.is_equal(math.inf)
    return is_result_x.select(x, log(total) * (x / (total - 1)))


def asinh(x: Lanes) -> Lanes:
    """log1p(|x| + x² / (1 + √(1 + x²))) with the sign of x. Above 2³⁰ it is ln |x| + ln 2, so x² cannot overflow."""
    magnitude = x.math("fabs")
    square = x * x
    is_large = magnitude > 2**30
    argument = is_large.select(magnitude, magnitude + square / (1 + (1 + square).math("sqrt")))
    return (log1p(argument) + is_large.select(math.log(2), 0)).math("copysign", x)


def tanh(x: Lanes) -> Lanes:
    """The [7/6] Padé approximant p / q of tanh(x / 2), followed by the double-angle formula."""
    half = x.clip(-9, 9) * 0.5
    p = half * evaluate_polynomial(half * half, [135135, 17325, 378, 1])
    q = evaluate_polynomial(half * half, [135135, 62370, 3150, 28])
    return 2 * p * q / (p * p + q * q)


def erf(x: Lanes) -> Lanes:
    """Abramowitz and Stegun's formula 7.1.26, whose error is under 1.5e-7."""
    t = 1 / (1 + 0.3275911 * x.math("fabs"))
    coefficients = [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]
    erfc = t * evaluate_polynomial(t, coefficients) * exp(-(x * x))
    return (1 - erfc).math("copysign", x)


def maximum(a: Lanes, b: Lanes) -> Lanes:
    return ((a > b) | a.is_nan()).select(a, b)


def minimum(a: Lanes, b: Lanes) -> Lanes:
    return ((a < b) | a.is_nan()).select(a, b)


def clamp(x: Lanes, low: Lanes, high: Lanes) -> Lanes:
    """NaN if any operand is NaN, as in torch."""
    return low.is_unordered(high).select(math.nan, x.clip(low, high))


def floor_divide(a: Lanes, b: Lanes) -> Lanes:
    """⌊a / b⌋ of the exact quotient, so 1 // 0.1 is 9. As in torch, −1 // ∞ is −1, and ∞ // b is NaN for b ≠ 0."""
    quotient = a.floor_divide(b)
    quotient = (quotient.is_equal(0) & (a * b < 0)).select(-1, quotient)
    return (a.math("fabs").is_equal(math.inf) & b.is_not_equal(0)).select(math.nan, quotient)


# The index of a formula is its variant of MAP.
FORMULAS: dict[str, Formula] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "addcmul": lambda a, b, c: a + b * c,
    "pow": lambda a, b: a.math("pow", b),
    "maximum": maximum,
    "minimum": minimum,
    "clamp": clamp,
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "eq": lambda a, b: a.is_equal(b),
    "ne": lambda a, b: a.is_not_equal(b),
    "where": lambda condition, a, b: condition.is_not_equal(0).select(a, b),
    "select_if_equal": lambda a, b, value: a.is_equal(b).select(value, 0),
    "abs": lambda x: x.math("fabs"),
    "round": lambda x: x.math("rint"),
    "floor": lambda x: x.math("floor"),
    "trunc": lambda x: x.math("trunc"),
    "sqrt": lambda x: x.math("sqrt"),
    "sin": lambda x: x.math("sin"),
    "cos": lambda x: x.math("cos"),
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": lambda x: x.apply_unless_zero(log1p),  # the running statistics call it mostly on zeros
    "erf": erf,
    "sigmoid": lambda x: 1 / (1 + exp(-x)),
    "tanh": tanh,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "relu": lambda x: (x < 0).select(0, x),
    "threshold_backward": lambda grad, x, threshold: (x <= threshold).select(0, grad),
    "leaky_relu": lambda value, x, slope: (x > 0).select(value, value * slope),
    "elu": lambda x, alpha: (x > 0).select(x, alpha * expm1(x)),
    "standardize": lambda x, mean, inverse_std: (x - mean) * inverse_std,
    "asinh": asinh,
    "floor_divide": floor_divide,
}


class Reducer(NamedTuple):
    """Reduces the values of ``formula`` along one axis with ``combine``, whose identity element is ``identity``."""

    formula: Formula
    combine: Formula = lambda a, b: a + b
    identity: float = 0.0


REDUCERS: dict[str, Reducer] = {
    "sum": Reducer(lambda x: x),
    "dot": Reducer(FORMULAS["mul"]),
    "squared_distance": Reducer(lambda a, b: (a - b) * (a - b)),
    "sum_if_equal": Reducer(FORMULAS["select_if_equal"]),
    "max": Reducer(lambda x: x, maximum, -math.inf),
    # `x_max` is the maximum of `x`, and so is NaN if any entry is.
    "max_if_equal": Reducer(lambda x, x_max, value: (x.is_equal(x_max) | x.is_nan()).select(value, 0), maximum),
}
