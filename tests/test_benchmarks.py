"""Benchmarks that reach into the package still run, at a size that measures nothing."""

import subprocess
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.slow
def test_the_camera_benchmark_times_every_part():
    words = "benchmarks.cameras --frames 500 --updates 3 --configs diffusion_bc debug"
    command = [sys.executable, "-m", *words.split()]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    assert "500 frames of each camera, 3 updates" in output
    assert "decoding     0.0 s" not in output
    assert "nan" not in output
