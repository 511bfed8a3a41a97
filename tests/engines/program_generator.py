"""Random torch programs as source code, so that a failing example can be read and run."""

import math
import random
from dataclasses import dataclass, field
from string import digits

import numpy as np
import torch as th
from torch.nn import functional as F

from sb3_twotimescale.engines.losses import quantile_huber_loss
from tests.engines.operator_templates import GROUP_WEIGHTS, TEMPLATE_GROUPS

SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 7, 17, 33]
MAX_ELEMENT_COUNT = 1200
DTYPES = [th.float32, th.int64, th.bool, th.int32, th.uint8, th.int8, th.float64, th.float16]
DTYPE_WEIGHTS = [24, 6, 4, 1, 1, 0.5, 1, 1]
FINITE_SCALARS = [0, 1, 2, 3, -1, -2, 0.0, 1.0, 2.0, 0.5, -0.5, 1.5, -2.75, 0.1, 0.3]
SPECIAL_SCALARS = [True, False, 256, -255, 2**24 + 1, -(10**9), 1e-38, math.inf, -math.inf]
TORCH_ERRORS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError, ZeroDivisionError, OverflowError)


def set_item(tensor, index, value):
    tensor[index] = value
    return tensor


def compute_gradients(outputs, parameters, order):
    """The gradients of a weighted sum of `outputs`; for `order` 2, those of a weighted sum of these gradients."""
    for remaining_order in reversed(range(order)):
        terms = [(x.flatten() * (th.arange(x.numel()) % 5 - 1.5)).sum() for x in outputs if x.requires_grad]
        gradients = th.autograd.grad(sum(terms), parameters, allow_unused=True, create_graph=remaining_order > 0)
        outputs = [gradient for gradient in gradients if gradient is not None]
    return outputs


GLOBALS = {"th": th, "F": F, "np": np, "inf": math.inf, "nan": math.nan}
GLOBALS |= {function.__name__: function for function in (set_item, compute_gradients, quantile_huber_loss)}


@dataclass
class RandomProgram:
    """`statements` read the tensors in `inputs` and `parameters` by name, and assign the list `outputs`."""

    inputs: dict = field(default_factory=dict)
    parameters: dict = field(default_factory=dict)
    statements: list = field(default_factory=list)

    def copy_tensors(self):
        inputs = [tensor.clone() for tensor in self.inputs.values()]
        parameters = [tensor.clone().requires_grad_() for tensor in self.parameters.values()]
        return inputs, parameters

    def run(self, inputs, parameters):
        variables = dict(zip([*self.inputs, *self.parameters], [*inputs, *parameters], strict=True))
        exec("\n".join(self.statements), GLOBALS, variables)
        return variables["outputs"]

    def __str__(self):
        inputs = [f"{name} = {format_tensor(tensor)}  # input" for name, tensor in self.inputs.items()]
        parameters = [f"{name} = {format_tensor(tensor)}.requires_grad_()" for name, tensor in self.parameters.items()]
        return "\n".join([*inputs, *parameters, *self.statements])


def format_tensor(tensor):
    return f"th.tensor({tensor.tolist()}, dtype={format_dtype(tensor.dtype)})"


def format_dtype(dtype):
    return str(dtype).replace("torch", "th")


class ProgramGenerator:
    """Runs each statement as it is drawn, and discards it if torch rejects it."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.array_rng = np.random.default_rng(seed)
        self.program = RandomProgram()
        self.variables = {}
        self.result_names = []
        self.fields = {}

    def generate_program(self, first_template):
        """A program of up to 6 operations. One of them is `first_template`, if torch accepts any operands for it."""
        templates = [self.rng.choice(group) for group in self.rng.choices(TEMPLATE_GROUPS, GROUP_WEIGHTS, k=5)]
        templates = [first_template, *templates[: self.rng.randint(0, 5)]]
        self.rng.shuffle(templates)
        for template in templates:
            for _ in range(8):
                if self.try_add_operation(template):
                    break
        output_names = [name for name in self.variables if self.rng.random() < 0.15] + self.result_names[-2:]
        output_names = [name for name in dict.fromkeys(output_names) if self.variables[name].numel()]
        self.program.statements.append(f"outputs = [{', '.join(output_names)}]")
        if self.rng.random() < 0.8 and any(self.variables[name].requires_grad for name in output_names):
            order = self.rng.choice([1, 1, 1, 1, 1, 2])
            parameters = ", ".join(self.program.parameters)
            self.program.statements.append(f"outputs += compute_gradients(outputs, [{parameters}], {order})")
        return self.program

    def try_add_operation(self, template):
        self.fields = {}
        variable_count = len(self.variables)
        statement_count = len(self.program.statements)
        try:
            self.result_names.append(self.add_statement(template.format_map(self)))
        except TORCH_ERRORS:
            del self.program.statements[statement_count:]
            for name in list(self.variables)[variable_count:]:
                for tensors in (self.variables, self.program.inputs, self.program.parameters):
                    tensors.pop(name, None)
            return False
        return True

    def add_statement(self, expression):
        name = f"t{len(self.variables)}"
        result = eval(expression, GLOBALS, self.variables)
        if result.numel() > 4 * MAX_ELEMENT_COUNT:
            raise ValueError(f"{expression} has {result.numel()} elements")
        self.variables[name] = result
        self.program.statements.append(f"{name} = {expression}")
        return name

    def draw_array(self, shape, dtype):
        """Mostly multiples of 1/4, on which arithmetic is exact and ties are frequent."""
        if dtype == th.bool:
            return self.array_rng.random(shape) < 0.5
        if not dtype.is_floating_point:
            return self.array_rng.integers(-4 if dtype.is_signed else 0, 6, shape)
        special_value = self.rng.choices([1.0, 0.1, -math.inf, math.inf, math.nan], [20, 6, 2, 1, 1])[0]
        return np.where(self.array_rng.random(shape) < 0.1, special_value, self.array_rng.integers(-10, 11, shape) / 4)

    def add_tensor(self, shape, dtype=None, array=None):
        """Add an input, a parameter or a constant, and return its name."""
        dtype = dtype or self.rng.choices(DTYPES, DTYPE_WEIGHTS)[0]
        tensor = th.tensor(self.draw_array(shape, dtype) if array is None else array).to(dtype)
        name = f"t{len(self.variables)}"
        if self.rng.random() < 0.15:
            return self.add_statement(format_tensor(tensor))
        is_parameter = dtype == th.float32 and self.rng.random() < 0.6
        (self.program.parameters if is_parameter else self.program.inputs)[name] = tensor
        self.variables[name] = tensor.clone().requires_grad_(is_parameter)
        return name

    def choose_tensor(self, shape, dtype=None):
        """The name of a tensor of `shape`: an existing one, or a new one in either memory order."""
        names = [name for name, x in self.variables.items() if x.shape == tuple(shape) and dtype in (None, x.dtype)]
        if names and self.rng.random() < 0.5:
            return self.rng.choice(names)
        if len(shape) > 1 and self.rng.random() < 0.3:
            return self.add_statement(f"{self.add_tensor([*shape[1:], shape[0]], dtype)}.movedim(-1, 0)")
        return self.add_tensor(shape, dtype)

    def __getitem__(self, field_name):
        """The source code for a field of the current template."""
        if field_name not in self.fields:
            self.fields[field_name] = getattr(self, f"draw_{field_name.rstrip(digits)}")()
        return self.fields[field_name]

    def get_first_operand(self):
        return self.variables[self["x"]]

    def draw_broadcast_shape(self):
        shape = list(self.get_first_operand().shape)
        if self.rng.random() < 0.5:
            return shape
        shape = [self.rng.choice([size, size, 1] if size > 1 else [1, 1, 3]) for size in shape]
        return shape[self.rng.randint(0, len(shape)) :] if self.rng.random() < 0.5 else shape

    def draw_x(self):
        if self.result_names and self.rng.random() < 0.85:
            return self.result_names[-1] if self.rng.random() < 0.7 else self.rng.choice(list(self.variables))
        shape = self.rng.choices(SIZES, k=self.rng.choice([0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 4, 5]))
        return self.choose_tensor(shape) if math.prod(shape) <= MAX_ELEMENT_COUNT else self.draw_x()

    def draw_y(self):
        return self.choose_tensor(self.draw_broadcast_shape())

    def draw_peer(self):
        """A tensor with the shape and dtype of x."""
        return self.choose_tensor(self.get_first_operand().shape, self.get_first_operand().dtype)

    def draw_mask(self):
        return self.choose_tensor(self.draw_broadcast_shape(), th.bool)

    def draw_operand(self):
        return self.draw_scalar() if self.rng.random() < 0.4 else self.draw_y()

    def draw_scalar_tensor(self):
        return self.choose_tensor([])

    def draw_vector(self):
        return self.choose_tensor(self.get_first_operand().shape[-1:], self.get_first_operand().dtype)

    def draw_optional_vector(self):
        return self.draw_vector() if self.draw_flag() else None

    def draw_weight(self):
        return self.choose_tensor([self.rng.choice(SIZES), self.get_first_operand().shape[-1]], th.float32)

    def draw_wide_weight(self):
        """Finite, because a product with a one-hot operand skips the terms 0 * inf, which are NaN in torch."""
        return self.add_tensor([40, 3], th.float32, self.array_rng.normal(size=(40, 3)))

    def draw_index(self):
        """One index along `dim` for each position on the other axes of x."""
        shape = list(self.get_first_operand().shape)
        limit = shape[self["dim"]]
        shape[self["dim"]] = 1
        return self.add_tensor(
            shape, self.rng.choice([th.int64] * 5 + [th.int32]), self.array_rng.integers(0, limit, shape)
        )

    def draw_columns(self):
        """One index along axis 1 for each row of x."""
        row_count, column_count = self.get_first_operand().shape[:2]
        columns = self.array_rng.integers(-column_count if self.draw_flag() else 0, column_count, row_count)
        return self.add_tensor([row_count], th.int64, columns)

    def draw_finite(self):
        return f"({self.rng.choice(FINITE_SCALARS)})"

    def draw_scalar(self):
        return f"({self.rng.choice(SPECIAL_SCALARS)})" if self.rng.random() < 0.15 else self.draw_finite()

    def draw_dtype(self):
        return format_dtype(self.rng.choices(DTYPES, [5, 5, 5, 1, 1, 1, 1, 1])[0])

    def draw_flag(self):
        return self.rng.random() < 0.5

    def draw_in_place(self):
        return "_" if self.rng.random() < 0.3 else ""

    def draw_size(self):
        return self.rng.randint(1, 3)

    def draw_offset(self):
        return self.rng.randint(-2, 2)

    def draw_reduction(self):
        return repr(self.rng.choice(["none", "mean", "sum"]))

    def draw_dim(self):
        axis_count = max(self.get_first_operand().ndim, 1)
        return self.rng.randrange(-axis_count, axis_count)

    def draw_dims(self):
        if self.draw_flag():
            return self.draw_dim()
        axes = self.draw_permutation()
        return axes[: self.rng.randint(0, len(axes))] if self.rng.random() < 0.9 else None

    def draw_permutation(self):
        axis_count = self.get_first_operand().ndim
        return [self.rng.choice([axis, axis - axis_count]) for axis in self.rng.sample(range(axis_count), axis_count)]

    def draw_position(self):
        size = self.get_first_operand().shape[self["dim"]]
        return self.rng.randrange(-size, size)

    def draw_slices(self):
        choices = [":", ":", ":", "1:", ":-1", "::2", "1::3", "-2:", "1:3", ":99", "0", "-1", "None"]
        return ", ".join(self.rng.choices(choices, k=self.rng.randint(1, max(self.get_first_operand().ndim, 1))))

    def draw_reshaped(self):
        shape = [self.get_first_operand().shape[axis] for axis in self.draw_permutation()]
        return [*shape[: self.rng.randint(0, len(shape))], -1]
