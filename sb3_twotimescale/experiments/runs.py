"""The specification of a run (``Run``) and its result (``Record``)."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

from sb3_twotimescale import __version__
from sb3_twotimescale.files import atomic_write
from sb3_twotimescale.zoo import CLASS_NAMES

RECORD_FORMAT_VERSION = 2
#: The seed of the envs that are used only for inspection or for warming up a worker.
AUXILIARY_SEED = 2**30 - 1

#: Maps the zoo name of each built-in algorithm to its package and class name.
ALGORITHMS = {
    **{name: ("sb3_twotimescale", class_name) for name, class_name in CLASS_NAMES.items()},
    **{name.lower(): ("stable_baselines3", name) for name in ("A2C", "DDPG", "DQN", "PPO", "SAC", "TD3")},
    **{name.lower(): ("sb3_contrib", name) for name in ("ARS", "CrossQ", "QRDQN", "TQC", "TRPO")},
    "ppo_lstm": ("sb3_contrib", "RecurrentPPO"),
    "ppo_mask": ("sb3_contrib", "MaskablePPO"),
}


class Predictor(Protocol):
    """An object with SB3's ``predict`` method."""

    @property
    def predict(self) -> Callable[..., tuple]: ...


#: The code of a custom arm: an algorithm class, a function from an observation to an action, or a ``Predictor``.
ArmCode = Callable[..., object] | Predictor


def compute_digest(data: object) -> str:
    """Return the first 12 hexadecimal digits of the SHA-256 hash of ``data``, which must be JSON-serializable."""
    encoded = json.dumps(data, sort_keys=True).encode()
    return hashlib.sha256(encoded).hexdigest()[:12]


def make_slug(text: str) -> str:
    """Convert ``text`` to at most 60 characters that are valid in a file name."""
    return re.sub(r"[^A-Za-z0-9_-]+", "-", text).strip("-")[:60]


def get_stable_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return ``config`` without the entries that depend on the seed or on the machine."""
    return {key: value for key, value in config.items() if key not in ("seed", "device", "engine_name")}


@cache
def get_software_versions() -> dict[str, str]:
    """Return the version of each package that affects training.

    This package's version ends in a digest of the algorithms' source, which can change within one version.
    """
    package_directory = Path(__file__).parents[1]
    excluded_names = {"experiments", "zoo", "callbacks", "tabular", "approximation", "cli.py", "__main__.py"}
    sources = [
        path.read_text("utf-8")
        for path in sorted(package_directory.rglob("*.py"))
        if path.relative_to(package_directory).parts[0] not in excluded_names
    ]
    versions = {"sb3-twotimescale": f"{__version__}+{compute_digest(sources)[:7]}"}
    for package in ("stable-baselines3", "sb3-contrib", "gymnasium", "torch"):
        versions[package] = version(package)
    return versions


@dataclass(frozen=True)
class Run:
    """The inputs that determine a run's result. They exclude the arm's name, so a renamed arm is not retrained.

    :param settings: the arguments of the model's constructor and of the env (``n_envs``, ``normalize``, ...),
        as JSON values
    :param steps: the number of env steps to train for; 0 for a fixed policy
    :param eval_every: the number of steps between evaluations, or ``None`` for the final evaluation only
    :param fingerprint: a digest of the resolved settings, the arm's code and the env. It is empty until the workers
        have inspected them, and in runs of format 1.
    :param code: the custom algorithm class or policy, if ``algo`` names one
    :param keep_model: whether the record includes the files of the trained model
    """

    algo: str
    env: str
    seed: int
    steps: int
    settings: dict[str, Any]
    eval_episodes: int
    eval_every: int | None
    eval_deterministic: bool
    fingerprint: str = ""
    code: ArmCode | None = None
    keep_model: bool = False

    @property
    def request(self) -> dict[str, Any]:
        """The fields that the study specifies, as JSON values."""
        names = ("algo", "env", "seed", "steps", "settings", "eval_episodes", "eval_every", "eval_deterministic")
        return {name: getattr(self, name) for name in names}

    @property
    def probe_steps(self) -> int:
        """The number of random steps that probe the env. It scales with ``steps``: a short run suggests a slow env."""
        return min(max(self.steps // 20, 100), 1000)

    @cached_property
    def name(self) -> str:
        """The stem of this run's file names, which depends on ``request`` and ``fingerprint``."""
        name = f"{make_slug(self.algo)}_{make_slug(self.env)}_seed{self.seed}_{compute_digest(self.request)}"
        return f"{name}_{self.fingerprint}" if self.fingerprint else name


@dataclass
class Record:
    """The result of a run.

    All times exclude start-up, evaluations and logging. ``seconds`` is always wall time.

    :param status: ``"finished"``, ``"diverged"`` or ``"failed"``
    :param message: the error, if the run diverged or failed
    :param steps: the number of env steps taken
    :param seconds: the wall time in ``learn``
    :param cpu_seconds: the process's CPU time in ``learn``
    :param episodes: the columns ``step``, ``seconds``, ``return`` and ``length`` of the training episodes
    :param evaluations: ``step``, ``seconds`` and ``returns`` of each evaluation. If the run finished, the last entry
        is the final evaluation.
    :param logs: the rows of SB3's logger, each with its ``step`` and ``seconds``
    :param config: the model's settings, including defaults
    :param software: the version of each package that trained the run
    :param warmed_up: whether the times exclude start-up; false in records of format 1
    :param digests: the result of an inspection, by setting, method or variable; not saved
    :param model_files: the content of the trained model's files, by file name; not saved
    """

    status: str = "finished"
    message: str = ""
    steps: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    episodes: dict[str, list[float]] = field(
        default_factory=lambda: {"step": [], "seconds": [], "return": [], "length": []}
    )
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    logs: list[dict[str, float]] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    software: dict[str, str] = field(default_factory=dict)
    warmed_up: bool = False
    digests: dict[str, str] = field(default_factory=dict, repr=False)
    model_files: dict[str, bytes] = field(default_factory=dict, repr=False)

    @property
    def score(self) -> float | None:
        """The mean return of the final evaluation, or ``None`` if the run did not finish."""
        if self.status != "finished":
            return None
        returns = self.evaluations[-1]["returns"]
        return sum(returns) / len(returns)

    def save(self, path: Path, run: Run) -> None:
        """Write this record and the request of ``run`` to ``path`` as JSON."""
        content = {
            "format": RECORD_FORMAT_VERSION,
            "run": run.request | {"fingerprint": run.fingerprint},
            "record": {name: value for name, value in vars(self).items() if name not in ("digests", "model_files")},
        }
        with atomic_write(path) as file:
            file.write(json.dumps(content).encode())

    @classmethod
    def load(cls, path: Path) -> "Record":
        """Read a record of the current format or an earlier one."""
        try:
            content = json.loads(path.read_bytes())
            if content["format"] <= RECORD_FORMAT_VERSION:
                return cls(**content["record"])
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{path} is corrupt. Delete it to train that run again.") from None
        raise ValueError(
            f"{path} has format {content['format']}, which is newer than the supported format "
            f"{RECORD_FORMAT_VERSION}. Upgrade sb3-twotimescale."
        )
