"""The package as users install it, run from outside the checkout."""

import os
import shutil
import subprocess
import zipfile

import pytest

from tests.helpers import ROOT, python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_trains(origin, tmp_path):
    if origin == "git":
        requirement = f"git+{ROOT.as_uri()}"
    else:
        ignored = shutil.ignore_patterns(".*", "logdir", "build", "*.egg-info")
        python(
            "-m",
            "build",
            shutil.copytree(ROOT, tmp_path / "source", ignore=ignored),
            "-o",
            tmp_path,
        )
        (requirement,) = tmp_path.glob("*.whl")
        assert {"tfwm/configs.yaml", "tfwm/py.typed"} <= set(
            zipfile.ZipFile(requirement).namelist()
        )
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--target", site, requirement)

    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    script = "from tfwm.core.config.loading import defaults_path; print(defaults_path())"
    assert python("-c", script, **options).strip() == str(site / "tfwm" / "configs.yaml")
    words = ["train", "--configs", "debug", "--task", "gym_Pendulum-v1", "--logdir", "run"]
    subprocess.run([site / "bin" / "tfwm", *words], check=True, **options)
    assert (tmp_path / "run" / "checkpoints" / "best.npz").exists()
