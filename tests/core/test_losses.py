"""A subclass's own loss is the one that runs, on either engine, whatever it reads."""

import math
import sys
from unittest import mock

import numpy as np
import pytest
import torch as th

from sb3_twotimescale import Loss, TwoTimescaleA2C, TwoTimescaleDQN
from tests.support import At, every_class, flat, more, small, weights

pytestmark = pytest.mark.filterwarnings("ignore:Updates run on the slower")
SGD = {
    "policy_kwargs": {"optimizer_class": th.optim.SGD},
    "learning_rate": 0.05,
    "max_grad_norm": None,
    "scale_values": False,
}
WEIGHT = 1.0


@every_class
def test_the_fused_engine_follows_any_change_to_a_built_in_loss(kind):
    model, loss = small(kind, engine="fused", **SGD).learn(40), kind.compute_loss

    def nothing(self, batch):
        return 0 * loss(self, batch)

    def fast_weights(model):
        return flat(model._fast_parameters())[:20]

    before = fast_weights(model)
    with mock.patch.object(kind, "compute_loss", nothing):
        np.testing.assert_array_equal(fast_weights(more(model, 40)), before)
    assert (fast_weights(more(model, 40)) != before).any()


def penalty(model, batch):
    return model.q_net(batch.observations).square().mean()


def with_term(term):
    def compute_loss(self, batch):
        extra = term(self, batch)
        return TwoTimescaleDQN.compute_loss(self, batch) + Loss(extra, {"extra": extra})

    return type("Own", (TwoTimescaleDQN,), {"compute_loss": compute_loss, "weight": 1.0, "order": 2, "history": [1.0]})


def set_global(value):
    return lambda _: setattr(sys.modules[__name__], "WEIGHT", value)


def assign(name, value):
    return lambda model: setattr(model, name, value)


def counting(self, batch):
    self.weight *= 0.9
    return self.weight * penalty(self, batch)


TERMS = {
    "a float": (lambda self, b: self.weight * penalty(self, b), assign("weight", 5.0), "fused"),
    "the class's float": (
        lambda self, b: self.weight * penalty(self, b),
        lambda m: setattr(type(m), "weight", 5),
        "fused",
    ),
    "an integer": (lambda self, b: penalty(self, b) ** self.order, assign("order", 1), "fused"),
    "a branch": (lambda self, b: penalty(self, b) * (5 if self.weight > 2 else 1), assign("weight", 5.0), "fused"),
    "math": (lambda self, b: math.exp(self.weight) * self.gamma * penalty(self, b), assign("weight", 2.0), "fused"),
    "a type": (lambda self, b: isinstance(self.weight, float) * penalty(self, b), assign("weight", 1), "fused"),
    "a global": (lambda self, b: WEIGHT * penalty(self, b), set_global(5.0), "fused"),
    "the timestep": (lambda self, b: self.num_timesteps / 50 * penalty(self, b), assign("num_timesteps", 70), "fused"),
    "a tensor": (lambda self, b: self.weight * penalty(self, b), assign("weight", th.tensor(5.0)), "fused"),
    "a list": (lambda self, b: self.history[-1] * penalty(self, b), lambda m: m.history.append(5.0), "torch"),
    "an item": (
        lambda self, b: penalty(self, b) * b.rewards.mean().item() * self.weight,
        assign("weight", 5.0),
        "torch",
    ),
    "a side effect": (counting, assign("weight", 5.0), "torch"),
    "NumPy's noise": (
        lambda self, b: np.random.rand() * self.weight * penalty(self, b),
        assign("weight", 5.0),
        "torch",
    ),
}


@pytest.mark.parametrize(("term", "change", "engine"), TERMS.values(), ids=TERMS)
def test_whatever_a_loss_reads_may_change_during_a_run(term, change, engine):
    def trained(engine, change):
        with mock.patch.object(sys.modules[__name__], "WEIGHT", 1.0):
            model = small(with_term(term), engine=engine, **SGD).learn(100, At(50, change))
            return model, model.engine_name

    (quick, name), (plain, _), (unchanged, _) = trained("auto", change), trained("torch", change), trained("auto", id)
    assert name == engine
    np.testing.assert_allclose(weights(quick), weights(plain), atol=1e-5)
    assert not np.allclose(weights(quick), weights(unchanged), atol=1e-4)
    assert quick.logger.name_to_value["train/extra"] == pytest.approx(plain.logger.name_to_value["train/extra"], 1e-3)


def test_a_float_that_is_annealed_at_every_step_needs_no_new_trace():
    def anneal(names, _):
        names["self"].ent_coef *= 0.99
        return True

    model = small(TwoTimescaleA2C, ent_coef=0.1).learn(20)
    runner = model._update_runner()
    assert more(model, 200, anneal)._update_runner() is runner


def test_explain_names_the_operator_that_keeps_a_loss_on_torch():
    model = small(with_term(lambda self, batch: self.q_net(batch.observations).sort()[0].mean()))
    assert model.explain().startswith("Updates: torch, because it calls `aten.sort")
    assert "Actions: fused" in model.explain()


def test_a_loss_that_is_no_scalar_is_refused():
    with pytest.raises(ValueError, match=r"`compute_loss` must give scalar tensors.*shape \(8, 1\)"):
        small(with_term(lambda self, batch: batch.rewards)).learn(40)


def test_gradients_can_be_read_after_an_update():
    models = [small(TwoTimescaleDQN, engine=engine).learn(40) for engine in ("fused", "torch")]
    for fused, plain in zip(*(model.q_net.parameters() for model in models), strict=True):
        th.testing.assert_close(fused.grad, plain.grad)
