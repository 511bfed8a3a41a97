"""The methods by which a model is saved, loaded and exported. The work is done in the modules that they call."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any, TypeVar

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import GymEnv

from sb3_twotimescale.core import checkpoints, gsde, saving
from sb3_twotimescale.core.identity import weights_digest
from sb3_twotimescale.engines.randomness import Stream
from sb3_twotimescale.envs.statistics import get_normalization
from sb3_twotimescale.export.onnx import export_onnx
from sb3_twotimescale.export.stock import to_stock
from sb3_twotimescale.policies.interchange import pop_load_flags
from sb3_twotimescale.storage.archive import Location

Self = TypeVar("Self")


class ModelFiles(BaseAlgorithm):
    _predict_stream: Stream

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in saving.LIVE}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *saving.LIVE, *saving.REBUILT]

    def _after_load(self, changed: dict[str, Any]) -> None:
        """Bring other settings into line with those that were ``changed`` by the arguments of ``load``."""

    def _fit_weights(self, weights: dict[str, Any]) -> dict[str, Any]:
        """The state dicts of a file whose settings may since have changed, as this model's objects load them."""
        return weights

    def _after_weights(self) -> None:
        """Bring whatever depends on the weights into line with those from a file."""
        if self.use_sde:
            with self._predict_stream.active(self.device):
                gsde.draw(self, 1)

    def _after_stock_variables(self) -> None:
        """Convert the torch variables of a stock model's file to this model's units."""

    def _checkpoint_extras(self) -> dict[str, Any]:
        """What else an algorithm's checkpoint holds."""
        return {"noise": gsde.get_noise(self)}

    def _resume_extras(self, run: dict[str, Any]) -> None:
        """Take ``_checkpoint_extras`` back."""
        gsde.set_noise(self, run.get("noise", []))

    def save(
        self: Any, path: Location, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save the settings, weights, optimiser and counters. A failure leaves an existing file as it was.

        :param path: a path, which gets ``.zip`` if it has no suffix, or an open binary file
        :param exclude: attributes to leave out; none by default
        :param include: attributes to save although they are usually left out; none by default
        """
        saving.write(self, path, exclude or (), include or ())

    @classmethod
    def load(
        cls: type[Self],
        path: Location,
        env: GymEnv | str | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        allow_pickle: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Load a model from ``save`` or ``save_checkpoint``.

        :param path: a path, whose ``.zip`` may be left out, or an open binary file
        :param env: the env to go on learning in; with None, the default, the model can only predict
        :param device: ``"auto"`` by default, as for the constructor
        :param custom_objects: values to use in the place of the file's, by name; none by default
        :param print_system_info: print the versions that saved the file and those at hand; False by default
        :param force_reset: start new episodes in ``env``; True by default
        :param allow_pickle: open fields that had no plain form, such as a lambda. This runs code from the file, so
            it is False by default.
        :param kwargs: settings to change
        """
        options = (custom_objects or {}, print_system_info, force_reset, allow_pickle)
        return saving.load(cls, path, env, device, *options, kwargs)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Train in another env. A model that was trained under ``VecNormalize`` keeps it, as in ``load``.

        :param env: an env with the model's spaces and number of envs
        :param force_reset: start new episodes; True by default
        """
        normalization = deepcopy(get_normalization(self._vec_normalize_env))
        super().set_env(
            saving.apply_normalization(type(self), env, normalization) if normalization else env, force_reset
        )

    def set_parameters(
        self: Any, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Take weights from another model, ours or SB3's. Nothing is unpickled, and ``radius`` is worked out again.

        :param load_path_or_dict: a dict like that of ``get_parameters``, or a model file
        :param exact_match: refuse missing or surplus weights; True by default
        :param device: has no effect, since the weights go to the policy's device; ``"auto"`` by default
        """
        digest = weights_digest(self.policy.state_dict())
        self._set_weights(load_path_or_dict, exact_match)
        if weights_digest(self.policy.state_dict()) != digest:
            self._on_weights_given()
        if self._plan is not None:
            self._inspect_weights()

    def _set_weights(self: Any, source: Any, exact_match: bool = True) -> None:
        self._settle()
        super().set_parameters(saving.fitted_weights(self, source), exact_match)
        pop_load_flags(self.policy)  # a checkpoint's weights are this run's own
        self._timescales.reset_radius()
        if self._plan is not None:
            self._plan.user_code_has_run()

    @classmethod
    def from_stock(cls: type[Self], path: Location, env: GymEnv | str, **kwargs: Any) -> Self:
        """A new model that starts from the network in a stock SB3 zip. Nothing is unpickled.

        The architecture and SB3's settings come from the file. Ours have their defaults, and the optimiser is new.

        :param path: a file from the stock class's ``save``
        :param env: an env with the file's spaces
        :param kwargs: constructor arguments; ``policy`` and ``policy_kwargs`` are needed only for custom networks
        """
        return saving.from_stock(cls, path, env, kwargs)

    def to_stock(self: Any) -> Any:
        """A stock SB3 model that acts like this one on raw observations. Its saved zip loads without this package."""
        return to_stock(self)

    def export(self: Any, path: Location) -> None:
        """Write an ONNX file that maps a batch of raw observations to the actions of a deterministic ``predict``.

        :param path: a path or an open binary file
        """
        export_onnx(self, path, saving.transposed(self))

    def save_checkpoint(self: Any, path: Location) -> None:
        """Save all that an exact continuation needs: what ``save`` does, the buffer, the streams and the envs' state.

        It may be called between ``learn`` calls or from any callback.

        :param path: as for ``save``
        """
        checkpoints.save(self, path)

    @classmethod
    def load_checkpoint(
        cls: type[Self],
        path: Location,
        env: GymEnv | str,
        device: th.device | str = "auto",
        allow_pickle: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Load a checkpoint into a new model. Go on with ``learn(n, reset_num_timesteps=False)``.

        :param path: a file from ``save_checkpoint``
        :param env: built like the saved one: as many envs, with the same wrappers
        :param device: ``"auto"`` by default, as for the constructor
        :param allow_pickle: False by default, as for ``load``
        :param kwargs: settings to change
        """
        return checkpoints.load(cls, path, env, device, allow_pickle, kwargs)

    def restore_checkpoint(self: Any, path: Location, allow_pickle: bool = False) -> None:
        """Bring this model to the state of a checkpoint whose script gave the same settings and env.

        The settings that the script left out come from the checkpoint. Those without a plain form, such as a lambda,
        stay this model's own and need no ``allow_pickle``.

        :param path: a file from ``save_checkpoint``
        :param allow_pickle: False by default, as for ``load``
        """
        checkpoints.restore(self, path, allow_pickle)
