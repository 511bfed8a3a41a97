"""The environment markers of the requirements, and the Makefile's virtual environment."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
REQUIREMENTS = [
    Requirement(line)
    for lines in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())
    for line in lines
]
CONSTRAINTS = [
    Requirement(line) for line in (ROOT / "constraints.txt").read_text("utf-8").splitlines() if not line.startswith("#")
]

MARKER_VARIABLES = ("sys_platform", "platform_machine", "platform_release", "platform_version")
PLATFORMS = {
    "linux": ("linux", "x86_64", "6.8.0-45-generic", "#45-Ubuntu SMP PREEMPT_DYNAMIC"),
    "linux-arm": ("linux", "aarch64", "6.1.0-18-arm64", "#1 SMP Debian 6.1.76-1"),
    "windows": ("win32", "AMD64", "11", "10.0.22631"),
    "macos-13": ("darwin", "arm64", "22.6.0", "Darwin Kernel Version 22.6.0: root:xnu-8796/RELEASE_ARM64_T6000"),
    "macos-14": ("darwin", "arm64", "23.6.0", "Darwin Kernel Version 23.6.0: root:xnu-10063/RELEASE_ARM64_T6000"),
    "macos-15": ("darwin", "arm64", "24.1.0", "Darwin Kernel Version 24.1.0: root:xnu-11215/RELEASE_ARM64_T6000"),
}
PYTHON_VERSIONS = ("3.10", "3.11", "3.12", "3.13", "3.14")


def select_specifiers(requirements, platform, python_version):
    """The combined version specifier of each package whose marker is true on ``platform``."""
    environment = dict(zip(MARKER_VARIABLES, PLATFORMS[platform], strict=True), python_version=python_version)
    specifiers = {}
    for requirement in requirements:
        if requirement.marker is None or requirement.marker.evaluate(environment):
            name = canonicalize_name(requirement.name)
            specifiers[name] = requirement.specifier & specifiers.get(name, "")
    return specifiers


def test_no_marker_uses_platform_release():
    """pip 24.1 to 25.3 raise InvalidVersion for it on Linux. Later versions of ``packaging`` do not."""
    assert [str(entry) for entry in REQUIREMENTS + CONSTRAINTS if "platform_release" in str(entry.marker)] == []


@pytest.mark.parametrize("platform", PLATFORMS)
def test_pins_are_unique_and_satisfy_requirements(platform):
    for python_version in PYTHON_VERSIONS:
        required = select_specifiers(REQUIREMENTS, platform, python_version)
        for name, specifier in select_specifiers(CONSTRAINTS, platform, python_version).items():
            [pin] = specifier
            assert name not in required or pin.version in required[name], (name, python_version)


@pytest.mark.parametrize(
    ("platform", "python_version", "name", "version"),
    [
        ("macos-13", "3.12", "torch", "2.11.0"),
        ("macos-13", "3.12", "onnxruntime", "1.23.2"),
        ("macos-13", "3.12", "opencv-python-headless", "5.0.0.93"),
        ("macos-14", "3.12", "opencv-python-headless", "5.0.0.93"),
        ("linux", "3.10", "onnxruntime", "1.23.2"),
    ],
)
def test_newest_version_with_wheel_is_allowed(platform, python_version, name, version):
    assert name in select_specifiers(REQUIREMENTS, platform, python_version)
    assert version in select_specifiers(REQUIREMENTS + CONSTRAINTS, platform, python_version)[name]


def test_source_only_versions_and_missing_packages_are_excluded():
    for platform in ("macos-13", "macos-14"):
        assert "5.1.0.95" not in select_specifiers(REQUIREMENTS, platform, "3.12")["opencv-python-headless"]
    assert "box2d" in select_specifiers(REQUIREMENTS, "linux", "3.13")
    assert "box2d" not in select_specifiers(REQUIREMENTS, "linux", "3.14")
    assert "box2d" not in select_specifiers(REQUIREMENTS, "linux-arm", "3.12")


# Like Debian's Python without python3-venv, it creates the interpreter before it fails with $VENV_STATUS.
MOCK_PYTHON = """#!/bin/sh
[ "$1" = -c ] && exit "$VERSION_STATUS"
mkdir -p ".venv/$SCRIPT_DIRECTORY"
touch .venv/pyvenv.cfg
printf '#!/bin/sh\\necho "$@" >> calls.log\\nexit %s\\n' "$VENV_STATUS" > ".venv/$SCRIPT_DIRECTORY/python"
chmod +x ".venv/$SCRIPT_DIRECTORY/python"
exit "$VENV_STATUS"
"""


@pytest.fixture
def run_make_demo(tmp_path):
    if os.name != "posix" or shutil.which("make") is None:
        pytest.skip("requires make and a POSIX shell")
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "mock_python").write_text(MOCK_PYTHON)
    (tmp_path / "mock_python").chmod(0o755)

    def run_make_demo(**variables):
        defaults = {"PATH": os.environ["PATH"], "VERSION_STATUS": "0", "VENV_STATUS": "0", "SCRIPT_DIRECTORY": "bin"}
        command = ["make", "demo", "PYTHON=./mock_python"]
        return subprocess.run(command, cwd=tmp_path, env=defaults | variables, capture_output=True, text=True)

    return run_make_demo


@pytest.mark.parametrize("variables", [{}, {"OS": "Windows_NT", "SCRIPT_DIRECTORY": "Scripts"}])
def test_make_recovers_from_failed_venv_and_installs_once(run_make_demo, tmp_path, variables):
    failure = run_make_demo(VENV_STATUS="1", **variables)
    assert failure.returncode != 0
    assert "install python3-venv" in failure.stderr
    for _ in range(2):
        assert run_make_demo(**variables).returncode == 0
    calls = (tmp_path / "calls.log").read_text()
    assert calls.count("pip install") == 1
    assert calls.count("examples/demo.py") == 2


def test_make_rejects_old_python_before_creating_venv(run_make_demo, tmp_path):
    result = run_make_demo(VERSION_STATUS="1")
    assert result.returncode != 0
    assert "PYTHON=./mock_python is not Python 3.10 or newer" in result.stderr
    assert not (tmp_path / ".venv").exists()
