"""Compare the outputs of an ONNX graph with those of the model's ``predict``."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_twotimescale.envs.observations import shifted
from sb3_twotimescale.envs.statistics import by_key
from sb3_twotimescale.export.preprocessing import is_value_model
from sb3_twotimescale.export.samples import Batch, sample_masks, sample_observations
from sb3_twotimescale.policies.policies import action_values

if TYPE_CHECKING:
    from sb3_twotimescale.core.algorithm import TwoTimescaleAlgorithm as Model

BATCH_SIZES = (192, 48, 7, 3, 2, 1, 1, 1, 1)
LARGE_OBSERVATION_SIZE = 1000  # for an observation with more entries, such as an image, the first batch is skipped
CPU_TOLERANCE = 1e-4  # relative to the largest continuous output
TIE_FACTOR = 0.1  # scales the tolerance for ties, which is relative to the largest score
GPU_TOLERANCE = 1e-2  # GPU convolutions use TF32
MIN_OUTPUT_SCALE = 0.1
INPUT_PERTURBATION = 4 * float(np.finfo(np.float32).eps)
PERTURBATION_COUNT = 16


class _OnnxSession:
    """A serialised ONNX model in onnxruntime. The parameters are those of ``verify_graph``."""

    def __init__(self, content: bytes, input_names: list[str], transposed_keys: list[str | None]) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4  # errors are raised as exceptions too
        self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        self._input_names = input_names
        self._transposed_keys = transposed_keys

    def compute_outputs(self, batch: Batch, masks: dict[str, np.ndarray]) -> np.ndarray:
        arrays = [np.moveaxis(array, 1, -1) if key in self._transposed_keys else array for key, array in batch.items()]
        try:
            return self._session.run(None, dict(zip(self._input_names, [*arrays, *masks.values()], strict=True)))[0]
        except Exception as error:  # onnxruntime's exceptions have no other common base class
            raise _make_error(f"the graph fails for a batch of size {len(arrays[0])} ({error})") from error


class _ReferenceModel:
    """Computes the expected outputs for raw observations with the model itself."""

    def __init__(self, model: "Model") -> None:
        self.model: Any = model
        self.method_name = "predict_value" if is_value_model(model) else "predict"
        self.is_continuous = is_value_model(model) or isinstance(model.action_space, spaces.Box)
        self.tolerance = CPU_TOLERANCE if model.device.type == "cpu" else GPU_TOLERANCE
        self._output_scale = MIN_OUTPUT_SCALE  # grows to the largest output of the batches so far
        if isinstance(model.action_space, spaces.Box) and model.policy.squash_output:
            self._output_scale = float(np.abs([model.action_space.low, model.action_space.high]).max())

    def _normalize_observations(self, batch: Batch) -> Any:
        copies = {key: array.copy() for key, array in batch.items()}
        observations: Any = copies.get(None, copies)
        normalizer = self.model.get_vec_normalize_env()
        return observations if normalizer is None else normalizer.normalize_obs(observations)

    def compute_outputs(self, batch: Batch, masks: dict[str, np.ndarray]) -> np.ndarray:
        """Return the model's outputs. ``masks`` is empty, or contains the keyword argument ``action_masks``."""
        observations = self._normalize_observations(batch)
        if is_value_model(self.model):
            return np.asarray(self.model.predict_value(observations))
        return np.asarray(self.model.predict(observations, deterministic=True, **masks)[0])

    def _compute_scores(self, batch: Batch, masks: dict[str, np.ndarray], actions: np.ndarray) -> np.ndarray:
        """Return the action value or log-probability of each discrete action, which ``predict`` maximises."""
        model = self.model
        observations = shifted(self._normalize_observations(batch), model._observation_start, -1)
        tensors = model.policy.obs_to_tensor(observations)[0]
        indices = th.as_tensor(shifted(actions, model._action_start, -1), device=model.device)
        with model._current_engine().mode(training=False), th.no_grad():
            if hasattr(model.policy, "get_distribution"):
                scores = model.policy.get_distribution(tensors, **masks).log_prob(indices)
            else:
                scores = action_values(model.policy, tensors).gather(1, indices.long()[:, None])[:, 0]
        return scores.numpy(force=True)

    def _find_ties(
        self, batch: Batch, masks: dict[str, np.ndarray], actual: np.ndarray, expected: np.ndarray
    ) -> np.ndarray:
        """Return True for each row where both actions have equal scores up to rounding, or where a score is NaN."""
        if not all(self.model.action_space.contains(row.astype(self.model.action_space.dtype)) for row in expected):
            return np.zeros(len(expected), bool)
        actual_scores = self._compute_scores(batch, masks, actual)
        expected_scores = self._compute_scores(batch, masks, expected.astype(actual.dtype))
        margin = TIE_FACTOR * self.tolerance * _get_largest_magnitude(actual_scores)
        return ~(np.abs(actual_scores - expected_scores) > margin)

    def find_mismatches(
        self, graph: _OnnxSession, batch: Batch, masks: dict[str, np.ndarray], actual: np.ndarray, expected: np.ndarray
    ) -> np.ndarray:
        """Return the indices of the rows where ``actual`` and ``expected`` differ by more than rounding error."""
        margin = 0.0
        if self.is_continuous:
            self._output_scale = max(self._output_scale, _get_largest_magnitude(expected))
            margin = self.tolerance * self._output_scale

        def find_matches(low: np.ndarray, high: np.ndarray) -> np.ndarray:
            is_within = (expected >= low - margin) & (expected <= high + margin) | np.isnan(expected)
            return is_within.reshape(len(actual), -1).all(1)

        is_match = find_matches(actual, actual)
        if not is_match.all():
            # Normalisation magnifies the rounding of an input whose mean is much larger than its deviation.
            rng = np.random.default_rng(0)
            outputs = [graph.compute_outputs(_perturb_batch(batch, rng), masks) for _ in range(PERTURBATION_COUNT)]
            is_match |= find_matches(np.min(outputs, axis=0), np.max(outputs, axis=0))
        if not (is_match.all() or self.is_continuous):
            is_match |= self._find_ties(batch, masks, actual, expected)
        return np.flatnonzero(~is_match)


def _get_largest_magnitude(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _perturb_batch(batch: Batch, rng: np.random.Generator) -> Batch:
    """Return ``batch`` with each float perturbed by a few float32 rounding errors."""
    return {
        key: (array * (1 + INPUT_PERTURBATION * rng.choice([-1, 1], array.shape))).astype(array.dtype)
        if array.dtype.kind == "f"
        else array
        for key, array in batch.items()
    }


def _make_error(reason: str) -> ValueError:
    return ValueError(
        f"`export` wrote no file: {reason}. The graph is a trace of the policy, so it includes neither an override of "
        "`predict` nor Python code that depends on the input's values or on the batch size."
    )


def verify_graph(model: "Model", content: bytes, input_names: list[str], transposed_keys: list[str | None]) -> None:
    """Raise ``ValueError`` unless the serialised ONNX model ``content`` gives the model's outputs on sample inputs.

    :param input_names: one name for each observation array, followed by the name of the masks if there are any
    :param transposed_keys: the keys of the images that the graph takes in channel-last format
    """
    graph = _OnnxSession(content, input_names, transposed_keys)
    reference = _ReferenceModel(model)
    rng = np.random.default_rng(0)
    observation_size = sum(math.prod(space.shape) for space in by_key(model.observation_space).values())
    batch_sizes = BATCH_SIZES[1:] if observation_size > LARGE_OBSERVATION_SIZE else BATCH_SIZES
    observations = sample_observations(model, sum(batch_sizes), rng)
    prediction_errors = []
    for batch_size, end in zip(batch_sizes, np.cumsum(batch_sizes), strict=True):
        batch = {key: array[end - batch_size : end] for key, array in observations.items()}
        masks = {"action_masks": sample_masks(model.action_space, batch_size, rng)} if model.use_masking else {}
        try:
            expected = reference.compute_outputs(batch, masks)
        except ValueError as error:  # a sample may lie outside the policy's domain, and give a NaN distribution
            prediction_errors.append(error)
            continue
        actual = graph.compute_outputs(batch, masks)
        method = f"`{type(model).__name__}.{reference.method_name}`"
        if actual.shape != expected.shape:
            raise _make_error(f"the graph's output has shape {actual.shape}, and that of {method} {expected.shape}")
        for index in reference.find_mismatches(graph, batch, masks, actual, expected):
            row = {key: array[index] for key, array in batch.items()}
            raise _make_error(
                f"the graph gives {actual[index]} and {method} gives {expected[index]}, in a batch of size "
                f"{batch_size}, for the observation {row.get(None, row)}"
            )
    if len(prediction_errors) == len(batch_sizes):
        raise prediction_errors[0]
