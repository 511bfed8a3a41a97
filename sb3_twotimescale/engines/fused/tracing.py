"""Tracing torch code, by running it once and intercepting the aten operators that it calls.

The backward pass is recorded in the same way, so gradients follow autograd's own formulas.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch as th
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_twotimescale.engines.distributions import disable_distribution_validation
from sb3_twotimescale.engines.fused import dtypes, rules
from sb3_twotimescale.engines.fused.aliasing import (
    ViewKey,
    check_no_overlap,
    get_storage_address,
    get_view_key,
    get_written_arguments,
)
from sb3_twotimescale.engines.fused.program import CannotFuse, Program, supports_direct_access
from sb3_twotimescale.engines.fused.values import Value, compute_quantile_losses
from sb3_twotimescale.engines.losses import quantile_huber_loss

# These read only the shape of their argument.
SHAPE_ONLY_OPERATORS = {
    "empty_like",
    "zeros_like",
    "ones_like",
    "full_like",
    "new_empty",
    "new_zeros",
    "new_ones",
    "new_full",
}
# These access a tensor's entries or its gradient without an operator.
UNTRACEABLE_METHODS = {
    "numpy",
    "__array__",
    "__dlpack__",
    "tolist",
    "data_ptr",
    "untyped_storage",
    "storage",
    "__reduce_ex__",
    "apply_",
    "map_",
    "map2_",
    "register_hook",
    "backward",
}
# The dispatch mode misses these conversions inside `Tensor([...])` and while a tensor is formatted.
SCALAR_CONVERSIONS = {"__float__", "__int__", "__index__", "__bool__", "__complex__", "__repr__", "__format__"}
SCALAR_READ_REASON = "it reads a tensor as a Python number, as `.item()` and `if` do"
# These read the elements of a nested sequence with the dispatch mode disabled.
SEQUENCE_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
# These read the memory of one argument directly. The values are its index and its keyword.
DIRECT_READS = {"tensor_split": (1, "tensor_indices_or_sections"), "tensordot": (2, "dims")}
# Each of these is traced as an allocation, followed by an in-place sampling method.
NOISE_FACTORIES: dict[Callable[..., th.Tensor], tuple[Callable[..., th.Tensor], str]] = {
    th.randn: (th.empty, "normal_"),
    th.randn_like: (th.empty_like, "normal_"),
    th.rand: (th.empty, "uniform_"),
    th.rand_like: (th.empty_like, "uniform_"),
}
# torch saves and restores a process-wide flag around each dispatch mode, so modes must not overlap across threads.
DISPATCH_MODE_LOCK = threading.RLock()


def _is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _iter_leaves(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if _is_sequence(value):
            yield from _iter_leaves(value)
        else:
            yield value


def _list_tensors(*values: Any) -> list[th.Tensor]:
    return [leaf for leaf in _iter_leaves(values) if isinstance(leaf, th.Tensor)]


def _find_rule(operator: OpOverload, name: str, args: Sequence[Any]) -> Callable[..., Any] | None:
    if operator.namespace not in ("aten", "prims") or any(parameter.is_out for parameter in operator._schema.arguments):
        return None
    functional_name = name.removesuffix("_")
    if functional_name in rules.BOOLEAN_RULES and all(dtypes.get_dtype(argument) == th.bool for argument in args):
        return rules.BOOLEAN_RULES[functional_name]
    return rules.NOISE_RULES.get(name) or rules.RULES.get(functional_name)


class Tracer(TorchDispatchMode):
    """Maps each real tensor to the symbolic value that represents it in ``program``.

    A tensor that depends on no input, live tensor or noise is a constant, and adds no instruction.

    :param live_tensors: tensors, such as parameters, that every run reads in place
    """

    def __init__(self, live_tensors: Iterable[th.Tensor]) -> None:
        super().__init__()
        self.program = Program()
        self._values: dict[int, dict[ViewKey, Value]] = defaultdict(dict)  # by storage, then by view
        self._live_tensors = {get_view_key(tensor): tensor for tensor in live_tensors}
        self._read_only_storages = set(map(get_storage_address, self._live_tensors.values()))
        self._constant_storages: set[int] = set()
        self._keep_alive: list[Any] = []  # prevents the reuse of a traced tensor's address
        self._first_error: Exception | None = None  # raised again by `record` if the traced code catches it

    def bind(self, tensor: th.Tensor, value: Value, read_only: bool = False) -> None:
        """Register ``value`` as the representation of ``tensor``."""
        if value.size != tensor.numel():
            raise CannotFuse(f"an operator's traced result has shape {value.shape}, expected {tuple(tensor.shape)}")
        if value.shape != tensor.shape:
            value = value.reshape(tensor.shape)
        storage = get_storage_address(tensor)
        self._keep_alive.append(tensor)
        self._constant_storages.discard(storage)
        self._values[storage][get_view_key(tensor)] = value
        if read_only:
            self._read_only_storages.add(storage)

    def wrap_tensor(self, tensor: th.Tensor) -> Value:
        """Create a value that reads and writes the memory of ``tensor`` in place."""
        if not supports_direct_access(tensor):
            raise CannotFuse(
                f"it uses a {tensor.dtype} tensor on {tensor.device} that is not contiguous float32 on the CPU"
            )
        return Value.allocate(self.program, tensor.shape, tensor=tensor)

    def _is_constant(self, tensor: th.Tensor) -> bool:
        storage = get_storage_address(tensor)
        is_external_scalar = (
            tensor.ndim == 0 and storage not in self._read_only_storages and storage not in self._values
        )
        return is_external_scalar or storage in self._constant_storages or tensor.numel() == 0

    def get_value(self, argument: Any) -> Any:
        """Replace each tensor in an operator's ``argument`` by its value."""
        if isinstance(argument, list | tuple):
            return [self.get_value(item) for item in argument]
        if not isinstance(argument, th.Tensor):
            return argument
        if self._is_constant(argument):
            if argument.is_complex():
                raise CannotFuse(f"it uses a constant of dtype {argument.dtype}")
            return Value.make_constant(self.program, argument.detach().float().numpy())
        views = self._values[get_storage_address(argument)]
        key = get_view_key(argument)
        if key not in views and key in self._live_tensors:
            views[key] = self.wrap_tensor(self._live_tensors[key])
        if key not in views:
            raise CannotFuse(
                f"it uses a tensor of shape {tuple(argument.shape)} that was created outside the trace, "
                "or modified in place through another view"
            )
        return views[key]

    def _trace_view(self, operator: OpOverload, tensor: th.Tensor, *args: Any, **kwargs: Any) -> list[Value]:
        """Compute the strides of a view by applying ``operator`` to a dummy tensor with the layout of the value."""
        value = self.get_value(tensor)
        axes = list(range(tensor.ndim))
        # A reshape that is incompatible with the layout needs a copy. Try batch-innermost order, then row-major.
        copy_orders = [[*axes[1:], 0], axes]
        while True:
            try:
                dummy = th.empty_strided(value.shape, value.strides, dtype=tensor.dtype)
                views = operator(dummy, *args, **kwargs)
                break
            except RuntimeError:
                value = self.get_value(tensor).copy(copy_orders.pop(0))
        return [
            replace(value, shape=tuple(view.shape), strides=view.stride(), offset=value.offset + view.storage_offset())
            for view in _list_tensors(views)
        ]

    def _check_writable(self, operator: OpOverload, destination: th.Tensor) -> None:
        storage = get_storage_address(destination)
        is_local = storage in self._constant_storages or storage in self._values or destination.numel() == 0
        if storage in self._read_only_storages or not is_local:
            raise CannotFuse(f"`{operator}` changes a weight, a buffer or a setting in place")

    def _evaluate_constant(
        self, operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], is_fresh: bool
    ) -> Any:
        """Run an operator that adds no instruction, and register its results as constants."""
        results = operator(*args, **kwargs)
        self._keep_alive.append(results)
        for storage in map(get_storage_address, _list_tensors(results)):
            if storage in self._constant_storages or storage in self._values or storage in self._read_only_storages:
                continue  # an empty view is a constant, but its base may not be
            self._constant_storages.add(storage)
            if operator.is_view and not is_fresh and storage:  # a view of a scalar from outside the trace
                self._read_only_storages.add(storage)
        return results

    def _trace_rule(
        self, operator: OpOverload, rule: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, Any]:
        """The results of ``operator``, and their values according to ``rule``."""
        name = operator.overloadpacket.__name__.removesuffix("_")
        arguments: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        operands = {key: self.get_value(argument) for key, argument in arguments.items()}
        dtypes.check_argument_dtypes(name, args, self._is_constant)
        if th.Tag.nondeterministic_seeded in operator.tags:  # only the shape matters, and no generator may advance
            first_argument = args[0] if operator._schema.is_mutable else th.ones_like(args[0])
            results = operator(first_argument, *args[1:], generator=th.Generator())
        else:
            results = operator(*args, **kwargs)
        result_tensors = _list_tensors(results)
        for result in result_tensors:
            dtypes.check_result_dtype(result)
        return results, dtypes.apply_typed_rule(name, rule, arguments, operands, result_tensors[0].dtype)

    def _trace_decomposition(
        self, operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, Any]:
        """The results of ``operator``, and their values according to torch's decomposition."""
        if operator not in decomposition_table or th.Tag.nondeterministic_seeded in operator.tags:
            raise CannotFuse(f"it calls `{operator}`, which the fused engine does not support")
        with self:
            decomposed = list(_iter_leaves([decomposition_table[operator](*args, **kwargs)]))
        values = self.get_value(decomposed)
        results = operator(*args, **kwargs)
        for index, (result, source) in enumerate(zip(_iter_leaves([results]), decomposed, strict=True)):
            if result is not None:
                dtypes.check_result_dtype(result)
                dtypes.check_decomposition_scalars(operator, [*args, *kwargs.values()], result.dtype)
                values[index] = dtypes.cast_operand(values[index], source.dtype, result.dtype)
        return results, values

    def _trace_operator(self, operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if operator.has_kernel_for_dispatch_key(th.DispatchKey.CompositeImplicitAutograd):  # from a decomposition
            with self:
                return operator.decompose(*args, **kwargs)
        name = operator.overloadpacket.__name__
        inputs = _list_tensors(*args, *kwargs.values())
        destinations = _list_tensors(get_written_arguments(operator, args, kwargs))
        for destination in destinations:
            self._check_writable(operator, destination)
        is_random = th.Tag.nondeterministic_seeded in operator.tags
        is_fresh = name == "lift_fresh" and get_view_key(args[0]) not in self._live_tensors
        if not is_random and (is_fresh or name in SHAPE_ONLY_OPERATORS or all(map(self._is_constant, inputs))):
            return self._evaluate_constant(operator, args, kwargs, is_fresh)
        if name == "_local_scalar_dense":
            raise CannotFuse(SCALAR_READ_REASON)
        for destination in destinations:
            check_no_overlap(operator, destination, inputs)
        if name.endswith("_scatter") and 0 not in inputs[0].stride():  # torch writes to a copy with the same strides
            check_no_overlap(operator, inputs[0], inputs[:1])

        values: Any
        is_view = operator.is_view or name == "_unsafe_view"
        if is_view and name != "as_strided" and "dtype" not in operator.__name__:
            values = self._trace_view(operator, *args, **kwargs)
            results = operator(*args, **kwargs)
        elif (rule := _find_rule(operator, name, args)) is not None:
            results, values = self._trace_rule(operator, rule, args, kwargs)
        else:
            results, values = self._trace_decomposition(operator, args, kwargs)
        for destination in destinations:  # the values of its other views are outdated
            self._constant_storages.discard(get_storage_address(destination))
            self._values[get_storage_address(destination)].clear()
        for result, value in zip(_iter_leaves([results]), _iter_leaves([values]), strict=True):
            if result is not None:
                self.bind(result, value)
        return results

    @contextmanager
    def _record_error(self, error_type: type[Exception]) -> Iterator[None]:
        try:
            yield
        except error_type as error:
            self._first_error = self._first_error or error
            raise

    def __torch_dispatch__(
        self,
        operator: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        with self._record_error(Exception), th._C.DisableTorchFunction():
            return self._trace_operator(operator, args, kwargs or {})

    def trace_primitive(self, rule: Callable[..., Any], shapes: Sequence[Sequence[int]], *args: Any) -> list[th.Tensor]:
        """Apply ``rule`` to the values of ``args``, and return placeholder tensors of ``shapes`` for its results."""
        with th._C._DisableTorchDispatch():
            tensors = [th.zeros(shape) for shape in shapes]
            values = rule(*self.get_value(args))
            for tensor, value in zip(tensors, values if isinstance(values, tuple) else [values], strict=True):
                self.bind(tensor, value)
        return tensors

    @contextmanager
    def record(self) -> Iterator[None]:
        """Trace the torch code inside the block. Any exception in it is raised as ``CannotFuse``."""
        self._first_error = None
        try:
            with (
                DISPATCH_MODE_LOCK,
                disable_distribution_validation(),
                th.inference_mode(False),
                _FunctionInterceptor(self),
                self,
            ):
                yield
            if self._first_error is not None:
                raise self._first_error
        except CannotFuse:
            raise
        except Exception as error:
            raise CannotFuse(f"tracing it raised {type(error).__name__}: {error}") from error


class _FunctionInterceptor(TorchFunctionMode):
    """Intercepts the torch functions that cannot be traced correctly from their aten operators."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def _list_traced(self, value: Any) -> list[th.Tensor]:
        return [tensor for tensor in _list_tensors(value) if not self._tracer._is_constant(tensor)]

    def _check_no_direct_read(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Reject a call of the function ``name`` that reads traced entries without an operator."""
        if name in UNTRACEABLE_METHODS:
            raise CannotFuse(f"it calls `Tensor.{name}`")
        if name in SCALAR_CONVERSIONS and self._list_traced(args[0]):
            raise CannotFuse(SCALAR_READ_REASON)
        if name in DIRECT_READS:
            index, keyword = DIRECT_READS[name]
            if self._list_traced(args[index] if index < len(args) else kwargs.get(keyword)):
                raise CannotFuse(f"it passes a traced tensor as `{keyword}` of `{name}`")
        if name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            if any(tensor.numel() == 1 for tensor in self._list_traced(list(filter(_is_sequence, indices)))):
                raise CannotFuse("it indexes with a list that contains a traced scalar")

    @staticmethod
    def _stack_elements(data: Sequence[Any], constructed: th.Tensor) -> th.Tensor:
        """A traced equivalent of ``constructed``, which a constructor has built from the nested sequence ``data``."""
        elements = []
        for leaf, constant in zip(_iter_leaves(data), constructed.detach().flatten(), strict=True):
            element = leaf.detach().reshape(()).to(constructed.dtype) if isinstance(leaf, th.Tensor) else constant
            elements.append(element)
        return th.stack(elements).view(constructed.shape).detach().requires_grad_(constructed.requires_grad)

    def _trace_quantile_loss(self, quantiles: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """``quantile_huber_loss`` as one instruction, which provides the value and the first derivative."""

        def check_first_order(_: th.Tensor) -> None:
            if th.is_grad_enabled():
                raise CannotFuse("it differentiates `quantile_huber_loss` with create_graph=True")

        values, derivatives = self._tracer.trace_primitive(
            compute_quantile_losses, [quantiles.shape] * 2, quantiles, targets
        )
        losses = (values + derivatives * (quantiles - quantiles.detach())).sum(1)
        if losses.requires_grad:
            losses.register_hook(check_first_order)
        return losses / targets.shape[1]

    def _trace_function(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._check_no_direct_read(function.__name__, args, kwargs)
        if function in NOISE_FACTORIES:
            allocate, method_name = NOISE_FACTORIES[function]
            return getattr(allocate(*args, **kwargs), method_name)()
        if function is F.one_hot:
            class_indices, class_count = [*args, *kwargs.values()]
            shape = (*class_indices.shape, class_count)
            (one_hot,) = self._tracer.trace_primitive(rules.encode_one_hot, [shape], class_indices, class_count)
            return one_hot.long()
        if function is quantile_huber_loss:
            are_matrices = all(tensor.ndim == 2 and tensor.dtype == th.float32 for tensor in args)
            if are_matrices and len(args[0]) == len(args[1]):
                return self._trace_quantile_loss(*args)
        result = function(*args, **kwargs)
        if function.__name__ in SEQUENCE_CONSTRUCTORS:
            for data in filter(_is_sequence, (*args, *kwargs.values())):
                if self._list_traced(data):
                    return self._stack_elements(data, result)
        return result

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        with self._tracer._record_error(CannotFuse):  # a TypeError is normal here: it selects `__radd__` and the like
            return self._trace_function(function, args, kwargs or {})
