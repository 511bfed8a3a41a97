import numpy as np
import pytest
from stable_baselines3.common.envs import FakeImageEnv

from sb3_twotimescale import PowerLaw, check_step_sizes
from sb3_twotimescale.schedules import read_step_size, step_at
from tests.support import CONTINUOUS, SMALL, task, unsaved


def test_a_power_law_follows_its_formula():
    assert PowerLaw(0.3, 0.5, 10).at(np.array([0, 30, 80])) == pytest.approx([0.3, 0.15, 0.1])


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (0.9, 0.6, (True, True, True)),
        (1.0, 0.99, (True, True, True)),
        (0.9, 0.7, (True, True, False)),  # b = 3a − 2 exactly, although 3 * 0.9 - 2 > 0.7 in floats
        (0.9, 0.5, (False, True, False)),
        (0.6, 0.6, (False, False, False)),
        (1.1, 0.6, (False, False, False)),
        (0.0, 0.0, (False, False, False)),
    ],
)
def test_conditions(a, b, expected, capsys):
    report = check_step_sizes(PowerLaw(1, a), PowerLaw(1e-3, b))
    assert (report.assumption_3_1, report.a1, report.b1) == expected
    assert len(capsys.readouterr().out.splitlines()) == expected.count(False)


@pytest.mark.parametrize(("slow", "reason"), [(0.1, "a = 0"), (0, "zero"), (lambda left: left, "progress")])
def test_other_steps_meet_no_condition(slow, reason):
    report = check_step_sizes(slow, PowerLaw(1, 0.6), verbose=False)
    assert not (report.assumption_3_1 or report.a1 or report.b1)
    assert reason in str(report)


@pytest.mark.parametrize("kind", SMALL)
def test_every_default_meets_assumption_3_1(kind):
    images = FakeImageEnv(screen_height=36, screen_width=36, discrete=not issubclass(kind, CONTINUOUS))
    for policy, env in [("MlpPolicy", task(kind)), ("CnnPolicy", images)]:
        model = kind(policy, env, **unsaved(kind))
        assert check_step_sizes(getattr(model, model.SLOW_SETTING), model.learning_rate).assumption_3_1


def test_step_sizes_as_yaml_gives_them():
    assert read_step_size("tau", {"scale": "3e-3", "power": 0.6, "offset": "2e4"}) == PowerLaw(3e-3, 0.6, 2e4)
    assert read_step_size("tau", "1e-3") == 1e-3
    for bad, message in [
        ({"scale": 1}, "power"),
        ({"scale": 1, "powr": 1}, "`power`"),
        (True, "number"),
        (-1, "at least"),
    ]:
        with pytest.raises(ValueError, match=f"`tau`.*{message}"):
            read_step_size("tau", bad)


def test_progress_never_goes_below_zero():
    assert step_at(lambda left: left, 0, -0.14) == 0
