"""An update must not ask for a tensor's value, since a GPU would then stall and its graph be wrong."""

from unittest import mock

import pytest
import torch as th
from torch.overrides import TorchFunctionMode

from sb3_twotimescale.engines.phases import Limits
from sb3_twotimescale.engines.trees import map_leaves
from tests.support import every_class, small

ASKING = {"item", "__bool__", "__float__", "__int__", "__index__", "tolist", "numpy", "cpu", "nonzero"}


class NoAsking(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in ASKING, function
        return function(*args, **kwargs or {})


@every_class
@pytest.mark.parametrize("due", [False, True])
def test_the_code_that_a_gpu_would_run_asks_for_no_value(kind, due):
    options = {"prioritized_replay": True} if kind.BUFFER == "replay_buffer" else {}
    model = small(kind, engine="torch", **options).learn(40)
    runner, batch = model._update_runner(), map_leaves(lambda x: x if x is None else th.tensor(x), model._blank_batch())
    runner._on_gpu, limits = True, Limits(*th.tensor([0.5, 0.1, 100.0]), due)
    with model._training(), mock.patch.object(runner, "_descend") as descend, NoAsking():
        outputs = runner._update(batch, limits, (0.0,) * 3)
    assert descend.called and len(outputs) == 1 + len(options)
