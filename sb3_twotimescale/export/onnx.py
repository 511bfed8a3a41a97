"""Export a model's deterministic policy as an ONNX file, by tracing the policy's torch code."""

import io
import os
import warnings
from collections.abc import Collection
from contextlib import nullcontext
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_twotimescale.engines.engine import release_distribution
from sb3_twotimescale.envs.statistics import by_key
from sb3_twotimescale.export.branches import find_value_reads
from sb3_twotimescale.export.graph_names import rename_interface
from sb3_twotimescale.export.preprocessing import get_normalization_statistics, get_observation_starts, is_value_model
from sb3_twotimescale.export.standalone import Standardize
from sb3_twotimescale.export.verification import verify_graph
from sb3_twotimescale.files import atomic_write
from sb3_twotimescale.policies.policies import action_values, policy_actions

if TYPE_CHECKING:
    from sb3_twotimescale.core.algorithm import TwoTimescaleAlgorithm as Model

OPSET = 17


class ExportedPolicy(th.nn.Module):
    """Maps raw observations (one tensor for each key of the space) and optional masks to the env's actions.

    :param model: the model to export
    :param transposed_keys: the keys of the channel-last images
    """

    def __init__(self, model: "Model", transposed_keys: list[str | None]) -> None:
        super().__init__()
        self.policy = model.policy
        self.device = model.device
        self.transposed_keys = transposed_keys
        self.outputs_values = is_value_model(model)
        self.subspaces = by_key(model.observation_space)
        self.starts = get_observation_starts(model)
        self.action_start = model._action_start
        self.mask_size = model._mask_size
        self.standardizers = {}
        for key, statistics in get_normalization_statistics(model).items():
            dtype = th.float64 if self.subspaces[key].dtype == np.float64 else th.float32
            self.standardizers[key] = Standardize(*statistics, dtype).to(self.device)

    def _to_tensor(self, value: ArrayLike) -> th.Tensor:
        return th.as_tensor(np.array(value), device=self.device)

    def make_example_inputs(self) -> tuple[th.Tensor, ...]:
        """Return a valid batch of size 2 for tracing."""
        arrays = {key: np.zeros((2, *space.shape), space.dtype) for key, space in self.subspaces.items()}
        arrays |= {key: (arrays[key] + start).astype(arrays[key].dtype) for key, start in self.starts.items()}
        arrays |= {key: np.moveaxis(arrays[key], 1, -1) for key in self.transposed_keys}
        masks = [np.ones((2, self.mask_size), bool)] if self.mask_size else []
        return tuple(map(self._to_tensor, [*arrays.values(), *masks]))

    def forward(self, *inputs: th.Tensor) -> th.Tensor:
        tensors = dict(zip(self.subspaces, inputs, strict=False))
        tensors |= {key: tensors[key].permute(0, 3, 1, 2) for key in self.transposed_keys}
        tensors |= {key: standardize(tensors[key]) for key, standardize in self.standardizers.items()}
        tensors |= {key: tensors[key].long() - self._to_tensor(start).long() for key, start in self.starts.items()}
        observations = tensors.get(None, tensors)
        if self.outputs_values:
            return action_values(self.policy, observations)[:, 0]

        space = self.policy.action_space
        masks = inputs[len(self.subspaces) :]
        actions = policy_actions(self.policy, observations, True, *masks)
        if not isinstance(space, spaces.Box):
            return actions if self.action_start is None else actions + self._to_tensor(self.action_start).long()
        low = self._to_tensor(space.low).float()
        high = self._to_tensor(space.high).float()
        if self.policy.squash_output:
            return low + 0.5 * (actions + 1) * (high - low)
        return th.minimum(th.maximum(actions, low), high)


def _make_unique_name(name: str, used_names: Collection[str | None]) -> str:
    while name in used_names:
        name += "_"
    return name


def _trace_graph(model: "Model", module: ExportedPolicy, input_names: list[str], output_name: str) -> bytes:
    """Return the serialised ONNX model. torch rejects some names, such as "0", so tracing uses placeholders."""
    content = io.BytesIO()
    example_inputs = module.make_example_inputs()
    placeholders = [f"placeholder_{index}" for index in range(len(input_names) + 1)]
    module.training = False  # after tracing, torch restores this mode on all submodules
    try:
        with model._current_engine().mode(training=False), th.no_grad(), warnings.catch_warnings():
            if locations := find_value_reads(module, example_inputs):
                raise ValueError(
                    f"`export` wrote no file: the policy converts a value that depends on the observation to a Python "
                    f"or NumPy value at {locations[0]}. A traced graph would keep one result of that conversion for "
                    "all observations. Use tensor operations, such as `th.where`, instead."
                )
            # torch's newer exporter fails on SB3's policies. The tracer also warns about every shape check.
            warnings.simplefilter("ignore", DeprecationWarning)
            warnings.simplefilter("ignore", th.jit.TracerWarning)
            th.onnx.export(
                module,
                module.make_example_inputs(),
                content,  # type: ignore[arg-type]
                input_names=placeholders[:-1],
                output_names=placeholders[-1:],
                dynamic_axes={name: {0: "batch"} for name in placeholders},
                opset_version=OPSET,
                dynamo=False,
            )
    finally:
        for distribution in model._current_engine().inspection.distributions:
            release_distribution(distribution)
    names = dict(zip(placeholders, [*input_names, output_name], strict=True))
    examples = {name: tensor.numpy(force=True) for name, tensor in zip(input_names, example_inputs, strict=True)}
    return rename_interface(content.getvalue(), names, examples)


def export_onnx(model: "Model", path: Any, transposed_keys: list[str | None]) -> None:
    if find_spec("onnx") is None or find_spec("onnxruntime") is None:
        raise ImportError('`export` requires the onnx and onnxruntime packages: pip install "sb3-twotimescale[onnx]"')
    model._settle()
    module = ExportedPolicy(model, transposed_keys)
    default_name = _make_unique_name("observation", module.subspaces)
    input_names = [default_name if key in (None, "") else str(key) for key in module.subspaces]
    if module.mask_size:
        input_names.append(_make_unique_name("action_masks", input_names))
    output_name = _make_unique_name("value" if module.outputs_values else "action", input_names)
    content = _trace_graph(model, module, input_names, output_name)
    verify_graph(model, content, input_names, transposed_keys)
    with atomic_write(path) if isinstance(path, str | os.PathLike) else nullcontext(path) as file:
        file.write(content)
