"""Finding the attributes of an env that depend only on its constructor's arguments.

Python does not keep an object's constructor arguments, and constructing a second env may have side effects, so the
constructor's source is analysed. An attribute is left out whenever it may be random or may be state.
"""

import ast
import dis
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from types import FunctionType

# The functions, methods and types whose result depends only on their arguments.
PURE_CALLABLES_TEXT = """
    abs bool dict float int isinstance len list max min round sorted str sum tuple Path
    array asarray astype copy deepcopy dropna float32 float64 get reset_index to_numpy
"""
PURE_CALLABLES = frozenset(PURE_CALLABLES_TEXT.split())
PURE_MODULES = frozenset({"np", "numpy", "copy", "math"})
UNKNOWN_VALUE = ast.Name("<unknown>")


def _is_constructor_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "__init__"


def _get_arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


class _ConstructorAnalysis:
    """The data flow of one ``__init__``, without regard to the order of its statements.

    :param definition: the function's syntax tree
    :param parameters: the names of its parameters, ``self`` first
    """

    def __init__(self, definition: ast.AST, parameters: list[str]) -> None:
        self._prefix = f"{parameters[0]}."
        self._parameters = parameters[1:]
        self._sources: dict[str, list[ast.AST]] = defaultdict(list)  # by variable, the expressions that it depends on
        self._base_arguments: list[ast.AST] = []
        self._visit(definition, [])

    def _visit(self, node: ast.AST, conditions: list[ast.AST]) -> None:
        if isinstance(node, ast.Assign):
            for target in node.targets:
                self._add_assignment(target, node.value, conditions)
        elif isinstance(node, ast.AnnAssign | ast.AugAssign | ast.NamedExpr) and node.value is not None:
            self._add_assignment(node.target, node.value, conditions)
        elif isinstance(node, ast.For):
            self._add_assignment(node.target, UNKNOWN_VALUE, conditions)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            self._add_call_statement(node.value, conditions)
        if isinstance(node, ast.If):
            conditions = [*conditions, node.test]
        elif isinstance(node, ast.For | ast.While | ast.ExceptHandler):
            conditions = [*conditions, UNKNOWN_VALUE]
        for child in ast.iter_child_nodes(node):
            self._visit(child, conditions)

    def _add_assignment(self, target: ast.AST, value: ast.AST, conditions: list[ast.AST]) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            is_pairwise = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
            for index, element in enumerate(target.elts):
                self._add_assignment(element, value.elts[index] if is_pairwise else value, conditions)  # type: ignore[attr-defined]
        elif name := self._get_variable_name(target):
            self._sources[name] += [value, *conditions]
        elif isinstance(target, ast.Subscript | ast.Attribute | ast.Starred):  # a change to a part of a variable
            self._add_assignment(target.value, UNKNOWN_VALUE, conditions)

    def _add_call_statement(self, call: ast.Call, conditions: list[ast.AST]) -> None:
        """A call whose result is unused, such as ``rng.shuffle(data)``, may modify its arguments and its receiver."""
        if _is_constructor_call(call):
            self._base_arguments += [*_get_arguments(call), *conditions]
        elif ast.unparse(call.func) != "print":
            for operand in (*_get_arguments(call), getattr(call.func, "value", UNKNOWN_VALUE)):
                if name := self._get_variable_name(operand):
                    self._sources[name].append(UNKNOWN_VALUE)

    def _get_variable_name(self, node: ast.AST) -> str | None:
        """``x`` for a local variable, ``self.x`` for an attribute, and None for any other expression."""
        if isinstance(node, ast.Name):
            return node.id
        if isinstance(node, ast.Attribute) and f"{ast.unparse(node.value)}." == self._prefix:
            return self._prefix + node.attr
        return None

    def _iter_inputs(self, node: ast.AST, visited: set[str]) -> Iterator[str]:
        """The parameters, and the names of all other inputs such as globals and impure calls, that ``node`` reads."""
        name = self._get_variable_name(node)
        if name is None:
            if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] not in PURE_CALLABLES:
                yield UNKNOWN_VALUE.id
            for child in ast.iter_child_nodes(node):
                yield from self._iter_inputs(child, visited)
        elif name not in visited:
            visited.add(name)
            is_external = name not in self._sources and name not in PURE_CALLABLES | PURE_MODULES
            if name in self._parameters or is_external or name == UNKNOWN_VALUE.id:
                yield name
            for source in self._sources.get(name, ()):
                yield from self._iter_inputs(source, visited)

    def _get_inputs(self, nodes: list[ast.AST]) -> set[str]:
        return {name for node in nodes for name in self._iter_inputs(node, set())}

    def classify_attributes(self) -> dict[str, bool]:
        """For each assigned attribute, whether it depends on the parameters and on nothing else."""
        result = {}
        for name, sources in self._sources.items():
            if name.startswith(self._prefix):
                inputs = self._get_inputs(sources)
                result[name.removeprefix(self._prefix)] = bool(inputs) and inputs <= set(self._parameters)
        return result

    def has_pure_base_arguments(self) -> bool:
        """Whether the arguments of the base class's constructor depend on nothing but the parameters."""
        return self._get_inputs(self._base_arguments) <= {*self._parameters, self._prefix.removesuffix(".")}


def _find_reassigned_attributes(cls: type, method_names: list[str]) -> set[str]:
    """The attributes that the named methods, or the methods that they call, assign outside a constructor."""
    attributes = set()
    pending = list(method_names)
    for method_name in pending:
        for base in cls.__mro__:
            method = vars(base).get(method_name)
            if isinstance(method, FunctionType):
                code = inspect.unwrap(method).__code__
                pending += [name for name in code.co_names if name not in pending]
                if method_name != "__init__":
                    attributes |= {x.argval for x in dis.get_instructions(code) if x.opname == "STORE_ATTR"}
    return attributes


@cache
def find_constructor_attributes(cls: type) -> list[str]:
    """The attributes of ``cls`` that its constructor derives from its arguments alone, and that no episode assigns."""
    is_pure: dict[str, bool] = {}
    for base in cls.__mro__:
        constructor = vars(base).get("__init__")
        if not isinstance(constructor, FunctionType):
            continue
        parameters = inspect.signature(constructor).parameters
        try:
            definition = ast.parse(textwrap.dedent(inspect.getsource(constructor)))
        except (OSError, SyntaxError):
            # A dataclass or a class from `python -c` has no source. A default of None, or a dataclass's default
            # factory, usually stands for a value that the constructor draws.
            for name, parameter in parameters.items():
                has_constant_default = isinstance(parameter.default, int | float | str | tuple)
                is_pure.setdefault(name, has_constant_default or parameter.default is parameter.empty)
            break
        analysis = _ConstructorAnalysis(definition, list(parameters))
        is_pure = analysis.classify_attributes() | is_pure
        if not analysis.has_pure_base_arguments():
            break
    reassigned = _find_reassigned_attributes(cls, ["__init__", "reset", "step", "step_wait"])
    return [name for name in is_pure if is_pure[name] and name not in reassigned]
