"""One SIMD vector of float32 in LLVM IR, with Python's operators, so that formulas read like NumPy code."""

from collections.abc import Callable, Sequence
from functools import partialmethod

from llvmlite import binding, ir
from numba.core import cgutils

from sb3_twotimescale.jit import CONFIG

CPU_FEATURES = binding.get_host_cpu_features().flatten() if CONFIG.CPU_FEATURES is None else CONFIG.CPU_FEATURES
LANES = 16 if "+avx512f" in CPU_FEATURES else 8

FLOAT = ir.FloatType()
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
FLOAT_VECTOR = ir.VectorType(FLOAT, LANES)
INT32_VECTOR = ir.VectorType(INT32, LANES)
DOUBLE_VECTOR = ir.VectorType(ir.DoubleType(), LANES)

# The bit layout of float32
MANTISSA_BITS = 23
EXPONENT_BIAS = 127


def call_llvm_intrinsic(builder: ir.IRBuilder, name: str, result_type: ir.Type, *arguments: ir.Value) -> ir.Value:
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments)


def shuffle_vectors(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, indices: Sequence[int]) -> ir.Value:
    """Select the lanes at ``indices`` from the concatenation of ``first`` and ``second``."""
    mask = ir.Constant(ir.VectorType(INT32, len(indices)), list(indices))
    return builder.shuffle_vector(first, second, mask)


class Lanes:
    """A vector of floats, or of booleans after a comparison. Each operation appends IR to ``builder``."""

    def __init__(self, builder: ir.IRBuilder, vector: ir.Value) -> None:
        self.builder = builder
        self.vector = vector

    @classmethod
    def load(cls, builder: ir.IRBuilder, pointer: ir.Value, lane_count: int = LANES) -> "Lanes":
        vector_pointer = builder.bitcast(pointer, ir.VectorType(FLOAT, lane_count).as_pointer())
        return cls(builder, builder.load(vector_pointer, align=4))

    @classmethod
    def repeat(cls, builder: ir.IRBuilder, scalar: ir.Value, lane_count: int = LANES) -> "Lanes":
        """Broadcast ``scalar`` to every lane."""
        zeros = ir.Constant(ir.VectorType(scalar.type, lane_count), None)
        vector = builder.insert_element(zeros, scalar, INT32(0))
        return cls(builder, shuffle_vectors(builder, vector, vector, [0] * lane_count))

    def store(self, pointer: ir.Value) -> None:
        """Store the lanes as floats. Booleans become 0 and 1."""
        vector = self.vector
        if vector.type.element != FLOAT:
            vector = self.builder.uitofp(vector, FLOAT_VECTOR)
        self.builder.store(vector, self.builder.bitcast(pointer, vector.type.as_pointer()), align=4)

    @staticmethod
    def _to_vector(operand: "Lanes | float") -> ir.Value:
        if isinstance(operand, Lanes):
            return operand.vector
        return ir.Constant(FLOAT_VECTOR, [float(operand)] * LANES)

    def _emit_arithmetic(self, name: str, other: "Lanes | float", is_reflected: bool = False) -> "Lanes":
        operands = [self.vector, self._to_vector(other)]
        if is_reflected:
            operands.reverse()
        return Lanes(self.builder, getattr(self.builder, name)(*operands, flags=("contract",)))

    def _compare(self, symbol: str, other: "Lanes | float") -> "Lanes":
        compare = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        return Lanes(self.builder, compare(symbol, self.vector, self._to_vector(other)))

    __add__ = __radd__ = partialmethod(_emit_arithmetic, "fadd")
    __mul__ = __rmul__ = partialmethod(_emit_arithmetic, "fmul")
    __sub__ = partialmethod(_emit_arithmetic, "fsub")
    __rsub__ = partialmethod(_emit_arithmetic, "fsub", is_reflected=True)
    __truediv__ = partialmethod(_emit_arithmetic, "fdiv")
    __rtruediv__ = partialmethod(_emit_arithmetic, "fdiv", is_reflected=True)
    __lt__ = partialmethod(_compare, "<")
    __le__ = partialmethod(_compare, "<=")
    __gt__ = partialmethod(_compare, ">")
    __ge__ = partialmethod(_compare, ">=")
    is_equal = partialmethod(_compare, "==")
    is_not_equal = partialmethod(_compare, "!=")

    def __neg__(self) -> "Lanes":
        return self * -1

    def __or__(self, other: "Lanes") -> "Lanes":
        return Lanes(self.builder, self.builder.or_(self.vector, other.vector))

    def __and__(self, other: "Lanes") -> "Lanes":
        return Lanes(self.builder, self.builder.and_(self.vector, other.vector))

    def is_nan(self) -> "Lanes":
        return self.is_not_equal(self)

    def is_unordered(self, other: "Lanes") -> "Lanes":
        """True where either operand is NaN."""
        return Lanes(self.builder, self.builder.fcmp_unordered("uno", self.vector, other.vector))

    def floor_divide(self, divisor: "Lanes") -> "Lanes":
        """The floor of the quotient in float64. In float32, the quotient could round up to an integer."""
        operands = [self.builder.fpext(operand.vector, DOUBLE_VECTOR) for operand in (self, divisor)]
        quotient = self.builder.fdiv(*operands, flags=("contract",))
        rounded = call_llvm_intrinsic(self.builder, f"llvm.floor.v{LANES}f64", DOUBLE_VECTOR, quotient)
        return Lanes(self.builder, self.builder.fptrunc(rounded, FLOAT_VECTOR))

    def select(self, if_true: "Lanes | float", if_false: "Lanes | float") -> "Lanes":
        """``np.where(self, if_true, if_false)`` for a vector of booleans."""
        selected = self.builder.select(self.vector, self._to_vector(if_true), self._to_vector(if_false))
        return Lanes(self.builder, selected)

    def apply_unless_zero(self, function: Callable[["Lanes"], "Lanes"]) -> "Lanes":
        """``function(self)`` for a function that maps 0 to 0. It is skipped if all lanes are 0."""
        builder = self.builder
        result = cgutils.alloca_once(builder, FLOAT_VECTOR)
        self.store(result)
        nonzero_bits = builder.bitcast(self.is_not_equal(0).vector, ir.IntType(LANES))
        with builder.if_then(cgutils.is_not_null(builder, nonzero_bits)):
            function(self).store(result)
        return Lanes.load(builder, result)

    def clip(self, low: "Lanes | float", high: "Lanes | float") -> "Lanes":
        """Clip to [low, high]. A NaN lane stays NaN, as in ``np.clip``."""
        lower_bounded = (self < low).select(low, self)
        return (lower_bounded > high).select(high, lower_bounded)

    def math(self, name: str, *others: "Lanes | float") -> "Lanes":
        """Call the LLVM math intrinsic ``name``, such as ``sqrt`` or ``floor``, on ``self`` and ``others``."""
        operands = [self._to_vector(operand) for operand in (self, *others)]
        vector_type = self.vector.type
        result = call_llvm_intrinsic(self.builder, f"llvm.{name}.v{vector_type.count}f32", vector_type, *operands)
        return Lanes(self.builder, result)

    def compute_power_of_two(self) -> "Lanes":
        """2ⁿ for integers n from −126 to 127."""
        biased_exponent = self.builder.fptosi((self + EXPONENT_BIAS).vector, INT32_VECTOR)
        bits = self.builder.shl(biased_exponent, INT32_VECTOR([MANTISSA_BITS] * LANES))
        return Lanes(self.builder, self.builder.bitcast(bits, FLOAT_VECTOR))

    def extract_exponent(self) -> "Lanes":
        """⌊log₂ x⌋ for positive x."""
        bits = self.builder.bitcast(self.vector, INT32_VECTOR)
        biased_exponent = self.builder.lshr(bits, INT32_VECTOR([MANTISSA_BITS] * LANES))
        return Lanes(self.builder, self.builder.sitofp(biased_exponent, FLOAT_VECTOR)) - EXPONENT_BIAS


def make_lane_mask(builder: ir.IRBuilder, active_count: ir.Value) -> Lanes:
    """Create a mask that is true in the first ``active_count`` lanes."""
    limits = Lanes.repeat(builder, builder.trunc(active_count, INT32))
    lane_indices = INT32_VECTOR(list(range(LANES)))
    return Lanes(builder, builder.icmp_signed("<", lane_indices, limits.vector))
