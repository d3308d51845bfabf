"""The package as users install it, run from outside the checkout."""

import email
import importlib.util
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tests.helpers import ROOT, python

OWN_PACKAGES_ONLY = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def copy_of_checkout(folder):
    ignored = shutil.ignore_patterns(".*", "logdir", "build", "*.egg-info", "shared", "tests")
    return shutil.copytree(ROOT, folder / "source", ignore=ignored)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source archive, so that what the archive lacks is missed."""
    folder = tmp_path_factory.mktemp("wheel")
    python("-m", "build", copy_of_checkout(folder), "-o", folder)
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def metadata(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        return email.message_from_bytes(archive.read(name))


def requirements(metadata, python_version, extra):
    wanted = map(Requirement, metadata.get_all("Requires-Dist"))
    where = {"python_version": python_version, "extra": extra}
    return {x.name.replace("_", "-"): x for x in wanted if not x.marker or x.marker.evaluate(where)}


def supported_pythons(metadata):
    return [line.split()[-1] for line in metadata.get_all("Classifier") if "Python :: 3." in line]


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")]
    for program in filter(None, [sys.executable, *found]):
        answer = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
        if answer.startswith(f"Python {version}."):
            return program
    pytest.skip(f"Python {version} is neither on the PATH nor among pyenv's versions.")


def run(*words, cwd, env=OWN_PACKAGES_ONLY):
    result = subprocess.run(list(map(str, words)), cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-1000:] + result.stderr[-3000:]
    return result.stdout


def assert_pendulum_trains_and_exports(venv, folder):
    tfwm = venv / "bin" / "tfwm"
    words = ["--configs", "debug", "--task", "gym_Pendulum-v1", "--jit", "auto", "--logdir", "run"]
    run(tfwm, "train", *words, cwd=folder)
    run(tfwm, "plot", "run", "--out", "curve.png", cwd=folder)
    run(tfwm, "export", "run", "serving", cwd=folder)
    run(tfwm, "export", "run", "policy.tflite", "--format", "litert", cwd=folder)
    run(tfwm, "export", "run", "policy.onnx", "--format", "onnx", cwd=folder)
    for name in (
        "run/checkpoints/best.npz",
        "curve.png",
        "serving/saved_model.pb",
        "policy.tflite",
    ):
        assert (folder / name).stat().st_size


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_trains_the_headline_command(origin, wheel, tmp_path):
    site, source = tmp_path / "site", wheel if origin == "wheel" else f"git+{ROOT.as_uri()}"
    python("-m", "pip", "install", "--no-deps", "--target", site, source)
    assert (site / "tfwm" / "py.typed").exists()
    assert (site / "tfwm" / "analysis" / "report" / "page.html").exists()

    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    script = "from tfwm.config.loading import defaults_path; print(defaults_path())"
    assert python("-c", script, **options).strip() == str(site / "tfwm" / "configs.yaml")
    if not importlib.util.find_spec("dm_control"):
        pytest.skip("dm_control has no wheels for this Python.")
    words = ["train", "--configs", "dmc_vision", "plan2explore", "debug", "--logdir", "run"]
    run(site / "bin" / "tfwm", *words, **options)
    assert (tmp_path / "run" / "checkpoints" / "best.npz").exists()


def test_the_bounds_admit_what_users_already_have(metadata):
    common = {"numpy": "2.0.2", "pillow": "11.3.0", "tensorflow": "2.20.0", "keras": "3.10.0"}
    common |= {"tensorboard": "2.20.0", "h5py": "3.14.0", "mujoco": "3.3.0", "pyarrow": "18.1.0"}
    for version in ("3.11", "3.12", "3.13"):
        needed = requirements(metadata, version, "all")
        assert version in SpecifierSet(metadata["Requires-Python"])
        assert [name for name in common if common[name] not in needed[name].specifier] == []
        assert ("dm-control" in requirements(metadata, version, "")) == (version != "3.13")


@pytest.mark.slow
def test_the_floors_train_and_export(wheel, metadata, tmp_path):
    oldest, venv = supported_pythons(metadata)[0], tmp_path / "venv"
    floors = [
        f"{name}=={bound.version}"
        for name, requirement in requirements(metadata, oldest, "all").items()
        for bound in requirement.specifier
        if bound.operator == ">="
    ]
    assert len(floors) == len(requirements(metadata, oldest, "all"))
    run(find_python(oldest), "-m", "venv", venv, cwd=tmp_path)
    run(venv / "bin" / "pip", "install", "--no-compile", f"{wheel}[all]", *floors, cwd=tmp_path)
    assert_pendulum_trains_and_exports(venv, tmp_path)


@pytest.mark.slow
def test_the_newest_python_installs_trains_and_exports(metadata, tmp_path):
    program, source = find_python(supported_pythons(metadata)[-1]), copy_of_checkout(tmp_path)
    run("make", "install", f"PYTHON={program}", "EXTRAS=all,dev", cwd=source)
    assert_pendulum_trains_and_exports(source / ".venv", tmp_path)
