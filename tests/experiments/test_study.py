import codecs

import numpy as np
import pytest

from sb3_twotimescale import PowerLaw
from sb3_twotimescale.experiments.study import load_study
from sb3_twotimescale.zoo import CONFIGS

STUDY_YAML = """\
algos: [tt_dqn]
envs: [CartPole-v1]
steps: 100000
seeds: [8, 10]
settings:
  learning_rate: {scale: 0.001, power: 0.6, offset: 20000}
  max_grad_norm: null
grid:
  gamma: [0.9]
"""
BASE_STUDY = {"algos": "dqn", "envs": "CartPole-v1", "steps": 10, "seeds": 1}


def load_study_file(tmp_path, content):
    path = tmp_path / "study.yml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_study(path)


def get_run_names(study):
    return [run.name for run in study.runs]


@pytest.mark.parametrize(
    "variant",
    [
        codecs.BOM_UTF8 + STUDY_YAML.encode(),
        STUDY_YAML.encode("utf-16"),
        STUDY_YAML.replace("\n", "\r\n"),
        STUDY_YAML.replace("100000", "1e5").replace("0.001", "1e-3").replace("20000", "2E+4"),
        STUDY_YAML.replace("100000", "100_000").replace("[8, 10]", "[08, 010]").replace("null", "None"),
        STUDY_YAML.replace("[tt_dqn]", "tt_dqn").replace("[CartPole-v1]", "CartPole-v1").replace("[0.9]", "0.9"),
        STUDY_YAML.replace("algos: [tt_dqn]", "arms:\n  tt_dqn:").replace("[CartPole-v1]", "\n  - CartPole-v1:"),
    ],
    ids=["bom", "utf-16", "crlf", "exponents", "python", "single values", "empty mappings"],
)
def test_equivalent_yaml_gives_same_run_names(tmp_path, variant):
    assert get_run_names(load_study_file(tmp_path, variant)) == get_run_names(load_study_file(tmp_path, STUDY_YAML))


def test_python_values_give_same_run_names_as_yaml(tmp_path):
    settings = {"learning_rate": PowerLaw(1e-3, 0.6, 2e4), "max_grad_norm": None}
    study = load_study(
        None,
        algos="tt_dqn",
        envs=("CartPole-v1",),
        steps=1e5,
        seeds=range(8, 11, 2),
        settings=settings,
        grid={"gamma": np.array([0.9])},
    )
    assert get_run_names(study) == get_run_names(load_study_file(tmp_path, STUDY_YAML))


# Each line references the previous one 10 times, which expands to 10**11 values.
ALIAS_BOMB_YAML = "a: &a [1,1,1,1,1,1,1,1,1,1]\n" + "".join(
    f"{new}: &{new} [{', '.join([f'*{old}'] * 10)}]\n" for old, new in zip("abcdefghij", "bcdefghijk", strict=True)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (STUDY_YAML.replace("steps", "stpes"), "Unknown key `stpes`. Did you mean `steps`?"),
        (STUDY_YAML.replace("tt_dqn", "ttdqn"), "Did you mean `tt_dqn`?"),
        (STUDY_YAML.replace("100000", "100,000"), "`steps` must be a finite number, not '100,000'"),
        (STUDY_YAML.replace("steps: 100000\n", ""), "`steps` (-n on the command line) is required"),
        (STUDY_YAML + "steps: 5\n", "line 10: duplicate key `steps`"),
        (STUDY_YAML.replace("  gamma", "\tgamma"), "line 9 has a tab"),
        (STUDY_YAML.replace("steps: ", "steps:\xa0"), "line 3 has a tab or a no-break space"),
        (STUDY_YAML.replace("[8, 10]", "[8, 8]"), "`seeds` lists 8 more than once"),
        (STUDY_YAML.replace("[0.9]", "[]"), "`grid: gamma` is empty"),
        (STUDY_YAML.replace("[8, 10]", "1e9"), "`seeds` must be at least 1 and at most 100000"),
        (STUDY_YAML + "".join(f"  k{i}: [1, 2, 3, 4]\n" for i in range(30)), "more than 100,000 runs"),
        (STUDY_YAML.replace("CartPole-v1", "antigravity:Fly-v0"), "--gym-packages"),
        (STUDY_YAML.replace("gamma", "max_grad_norm.scale"), "has no fields"),
        (STUDY_YAML + "baseline: dqn\n", "Unknown `baseline` arm `dqn`"),
        (STUDY_YAML + "arms: {x: {algo: dqn, envs: Acrobot-v1}}\n", "arm `x`: Unknown env `Acrobot-v1`"),
        (STUDY_YAML.replace("algos: [tt_dqn]\n", ""), "`algos` or `arms` is required"),
        (STUDY_YAML + "title: !!python/object/apply:os.getcwd []\n", "could not determine a constructor"),
        (STUDY_YAML.encode() + "title: café".encode("cp1252"), "not UTF-8"),
        (STUDY_YAML.replace("[CartPole-v1]", "{E-v0: {score_range: [5, 5]}}"), "a low and a high score"),
        (STUDY_YAML.replace("tt_dqn", "os:system"), "Unknown `algo`"),
        ("- a list\n", "`key: value` pairs"),
        ("", "`envs` must name"),
        ("a: &a [*a]\n", "refers to itself"),
        (ALIAS_BOMB_YAML, "more than 1,000,000 values"),
        ("#" * 1_000_001, "larger than"),
    ],
    ids=lambda value: value[:24] if len(value) < 70 else "file",
)
def test_invalid_study_error_is_one_line_with_file_name(tmp_path, content, message):
    with pytest.raises(ValueError, match=r"study\.yml: ") as error_info:
        load_study_file(tmp_path, content)
    assert message in str(error_info.value)
    assert "\n" not in str(error_info.value)


def test_arm_names_and_title_are_strings(tmp_path):
    arms = "arms: {no: dqn, 1.10: dqn, 2024-01-01: dqn}\ntitle: 2024-01-01\n"
    study = load_study_file(tmp_path, STUDY_YAML.replace("algos: [tt_dqn]\n", arms))
    assert [cell.arm for cell in study.cells] == ["no", "1.10", "2024-01-01"]
    assert study.title == "2024-01-01"
    assert len(study.runs) == 2  # arms with equal settings share their runs


def test_later_layers_override_and_kwargs_merge():
    source = {
        "steps": 10,
        "settings": {"gamma": 0.5, "batch_size": 8, "policy_kwargs": {"net_arch": [4]}},
        "envs": {"A-v0": {"steps": 20, "settings": {"gamma": 0.6}}, "B-v0": None},
        "arms": {
            "x": {"algo": "dqn", "settings": {"policy_kwargs": {"activation_fn": "Tanh"}}},
            "y": {"algo": "dqn", "steps": 30, "envs": {"A-v0": {"settings": {"batch_size": 16}}}},
        },
    }
    runs = {(cell.arm, cell.env): cell.runs[0] for cell in load_study(source).cells}
    assert {key: run.steps for key, run in runs.items()} == {("x", "A-v0"): 20, ("y", "A-v0"): 30, ("x", "B-v0"): 10}
    assert runs["x", "B-v0"].settings["policy_kwargs"] == {"net_arch": [4], "activation_fn": "Tanh"}
    assert runs["y", "A-v0"].settings == {"gamma": 0.6, "batch_size": 16, "policy_kwargs": {"net_arch": [4]}}

    [run] = load_study(source, envs="B-v0", steps=5, seeds=[3], settings={"gamma": 0.7}).runs
    assert run.env == "B-v0"
    assert run.steps == 5
    assert run.seed == 3
    assert run.settings["gamma"] == 0.7


def test_grid_varies_numbers_power_laws_and_fields():
    power_law = {"scale": 0.1, "power": 0.9, "offset": 50}
    grid = {"tau.scale": [0.2, 0.3], "learning_rate": [0.01, power_law]}
    cells = load_study(BASE_STUDY, settings={"tau": power_law}, grid=grid).cells
    assert [(cell.runs[0].settings["tau"], cell.runs[0].settings["learning_rate"]) for cell in cells] == [
        (power_law | {"scale": scale}, rate) for scale in (0.2, 0.3) for rate in (0.01, power_law)
    ]
    assert cells[1].label == "dqn, tau.scale=0.2, learning_rate=0.1/(1+n/50)^0.9"


def test_later_setting_removes_grid_axes():
    source = BASE_STUDY | {"grid": {"tau.scale": [0.2, 0.3], "gamma": [0.8, 0.9]}}
    [run] = load_study(source, settings={"tau": 1.0, "gamma": 0.5}).runs
    assert run.settings == {"tau": 1.0, "gamma": 0.5}


def test_sb3_arm_uses_zoo_entry():
    [run] = load_study(None, algos="a2c", envs="Pendulum-v1", seeds=1, zoo=True, settings={"gamma": 0.8}).runs
    assert run.steps == 1_000_000
    assert run.settings["n_envs"] == 8
    assert run.settings["normalize"] is True
    assert run.settings["learning_rate"] == "lin_7e-4"
    assert run.settings["gamma"] == 0.8
    assert run.settings["policy_kwargs"] == {"log_std_init": -2, "ortho_init": False}


def test_atari_id_uses_atari_entry():
    tt_run, sb3_run = load_study(None, algos=["tt_a2c", "a2c"], envs="PongNoFrameskip-v4", seeds=1, zoo=True).runs
    assert tt_run.settings["policy"] == "CnnPolicy"
    assert "env_wrapper" not in sb3_run.settings
    assert sb3_run.settings["policy_kwargs"]["optimizer_class"] == "RMSpropTFLike"


@pytest.mark.parametrize("line", ["policy_kwargs: \"dict(x=open('executed', 'w'))\"", "env_wrapper: some.Wrapper"])
def test_code_in_zoo_config_is_rejected_without_execution(tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "custom.yml").write_text(f"CartPole-v1:\n  {line}\n")
    with pytest.raises(ValueError, match=rf"custom\.yml: .*{line.partition(':')[0]}"):
        load_study_file(tmp_path, STUDY_YAML + "zoo: custom.yml\n")
    assert not (tmp_path / "executed").exists()


def test_bundled_study_is_found_by_name(tmp_path, monkeypatch):
    for path in (CONFIGS / "studies").glob("*.yml"):
        assert load_study(path.stem).runs
    (tmp_path / "studies").mkdir()
    (tmp_path / "studies" / "tiny.yml").write_text(STUDY_YAML)
    monkeypatch.setattr("sb3_twotimescale.experiments.study.CONFIGS", tmp_path)
    assert load_study("tiny").title == "tiny"
    with pytest.raises(FileNotFoundError, match="bundled studies are tiny"):
        load_study("tinny")
