"""A tracer whose program records its random samples, so that verification can replay them in torch."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch as th
from torch._ops import OpOverload

from sb3_twotimescale.engines.fused.tracing import Tracer
from sb3_twotimescale.engines.fused.values import Value


class NoiseRecordingTracer(Tracer):
    def __init__(self, live_tensors: Iterable[th.Tensor]) -> None:
        super().__init__(live_tensors)
        self.noise: list[np.ndarray] = []  # after a run, the result of each random operator

    def __torch_dispatch__(
        self,
        operator: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        is_composite = operator.has_kernel_for_dispatch_key(th.DispatchKey.CompositeImplicitAutograd)
        if th.Tag.nondeterministic_seeded in operator.tags and not is_composite:
            value = self.get_value(result)
            stored_value = Value.make_persistent(self.program, value.shape, value.get_axis_order())
            stored_value.assign(value)
            self.noise.append(stored_value.to_numpy())
        return result
