"""Code that is embedded in a stock zip as source text, so that it loads under any Python version.

It imports only SB3's dependencies. Saved files contain the names of its classes and functions.
"""

from typing import Any

import torch as th

# Unpickling a `PolicyBuilder` evaluates this expression.
REVIVAL = "(lambda names: exec(source, names) or names['PolicyBuilder'](source, *arguments))({'__name__': 'exported'})"


class Standardize(th.nn.Module):
    """The normalisation and clipping of ``VecNormalize`` for one observation array, with frozen statistics."""

    mean: th.Tensor
    std: th.Tensor

    def __init__(self, mean: Any, std: Any, limit: float, dtype: th.dtype = th.float32) -> None:
        super().__init__()
        self.limit = limit
        for name, value in (("mean", mean), ("std", std)):
            self.register_buffer(name, th.tensor(value, dtype=dtype), persistent=False)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return ((observations.to(self.mean.dtype) - self.mean) / self.std).float().clamp(-self.limit, self.limit)


def standardizing(extractor: Any, statistics: dict[str | None, tuple]) -> type:
    """Return a subclass of ``extractor`` that standardises its input.

    :param statistics: the arguments of ``Standardize``, by Dict key (None for a Box)
    """

    class StandardizingExtractor(extractor):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.standardizers = th.nn.ModuleList(Standardize(*arguments) for arguments in statistics.values())

        def forward(self, observations: Any) -> Any:
            for key, standardize in zip(statistics, self.standardizers, strict=True):
                if key is None:
                    observations = standardize(observations)
                else:
                    observations = {**observations, key: standardize(observations[key])}
            return super().forward(observations)

    return StandardizingExtractor


def shifting(policy: Any, observation_starts: dict[str | None, Any], action_start: Any) -> type:
    """Return a subclass of ``policy`` whose ``predict`` supports discrete spaces with a nonzero ``start``."""

    class ShiftingPolicy(policy):
        def predict(self, observation: Any, *args: Any, **kwargs: Any) -> Any:
            for key, start in observation_starts.items():
                observation = observation - start if key is None else {**observation, key: observation[key] - start}
            actions, state = super().predict(observation, *args, **kwargs)
            return actions if action_start is None else actions + action_start, state

    return ShiftingPolicy


class PolicyBuilder:
    """A callable that replaces ``policy_class`` in a stock model.

    :param source: the source of this module and of the embedded classes
    :param classes: the policy class (key ``"policy"``) and classes of ``policy_kwargs``; embedded ones by name
    :param statistics: as for ``standardizing``
    :param starts: as for ``shifting``; empty if all spaces start at zero
    """

    __slots__ = ("__name__", "_arguments", "_source")  # SB3 would write each attribute into the zip a second time

    def __init__(
        self, source: str, classes: dict[str, Any], statistics: dict[str | None, tuple], starts: tuple
    ) -> None:
        self._source = source
        self._arguments = (classes, statistics, starts)
        self.__name__ = getattr(classes["policy"], "__name__", classes["policy"])  # SB3 reads it

    def __reduce__(self) -> tuple:
        return eval, (REVIVAL, {"source": self._source, "arguments": self._arguments})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        classes, statistics, starts = self._arguments
        options = kwargs | {key: globals()[cls] if isinstance(cls, str) else cls for key, cls in classes.items()}
        policy = options.pop("policy")
        if statistics:
            options["features_extractor_class"] = standardizing(options["features_extractor_class"], statistics)
        if starts:
            policy = shifting(policy, *starts)
        return policy(*args, **options)
