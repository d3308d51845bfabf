import re
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent


class BuildWithConfigs(build_py):
    """Puts configs.yaml, which people edit at the root, inside the installed package."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            self.copy_file("configs.yaml", str(Path(self.build_lib, "tfwm", "configs.yaml")))


# tests/test_install.py installs every floor. A cap needs a known break, named beside it.
TENSORFLOW = "2.18.0"  # The oldest that TensorFlow Probability 0.25 accepts.
FFMPEG = "imageio-ffmpeg>=0.6.0"  # Earlier ones bring an ffmpeg without -fps_mode.
CPU_EXTRAS = {
    "atari": ["ale-py>=0.10.0"],
    "crafter": ["crafter>=1.8.1"],
    "datasets": [
        "charset-normalizer>=3.3.0",
        "openpyxl>=3.1.2",
        "google-crc32c>=1.5.0",
        "zarr>=3.1.0",
        "pandas>=2.2.2",
        "pyarrow>=16.0.0",
        "av>=19.2.0",
    ],
    "litert": ["ai-edge-litert>=1.0.1"],
    "onnx": ["onnx>=1.17.0", "onnxruntime>=1.20.1", "tf2onnx>=1.17.0"],
    "plot": ["jinja2>=3.1.6", "matplotlib>=3.8.4"],
    "pusht": ["gym-pusht>=0.1.8"],  # Earlier ones admit pymunk 7, and crash with it.
    "slurm": ["submitit>=1.5.4"],
    "video": [FFMPEG, "pygame>=2.5.2"],
}

setup(
    name="tfwm",
    version=re.findall(r'__version__ = "(.+)"', (ROOT / "tfwm/__init__.py").read_text())[0],
    description="World-model agents, planners and offline policies in TensorFlow 2",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license_expression="MIT",
    python_requires=">=3.11",
    classifiers=[f"Programming Language :: Python :: 3.{minor}" for minor in (11, 12, 13)],
    packages=find_packages(include=["tfwm", "tfwm.*"]),
    package_data={"tfwm": ["py.typed"], "tfwm.analysis.report": ["page.html"]},
    cmdclass={"build_py": BuildWithConfigs},
    entry_points={"console_scripts": ["tfwm = tfwm.cli.main:main"]},
    install_requires=[
        "dm_control>=1.0.15; python_version < '3.13'",  # Its labmaze has no wheel for 3.13.
        "filelock>=3.14.0",
        "filetype>=1.2.0",
        "gymnasium>=1.2.2",
        "h5py>=3.11.0",
        "imageio>=2.33.0",
        "keras>=3.5.0",
        "mujoco>=3.0.0",
        "numpy>=1.26.0,<2.6",  # TensorFlow 2.22 fails at import with 2.6.
        "pillow>=10.0.0",
        "platformdirs>=4.0.0",
        "protobuf>=4.25.3",
        "psutil>=5.9.4",
        "ruamel.yaml>=0.17.21",
        "scipy>=1.13.0",
        "setuptools; python_version >= '3.12'",  # TensorFlow Probability imports its distutils.
        f"tensorboard>={TENSORFLOW}",
        f"tensorflow>={TENSORFLOW}",
        "tensorflow-probability[tf]>=0.25.0",
        "tqdm>=4.64.0",
    ],
    extras_require={
        **CPU_EXTRAS,
        "all": sorted({name for names in CPU_EXTRAS.values() for name in names}),
        "cuda": [  # Only this platform's wheel can use the CUDA libraries.
            f"tensorflow[and-cuda]>={TENSORFLOW}; sys_platform == 'linux'"
            " and platform_machine == 'x86_64'"
        ],
        "dev": [
            "build>=1",
            "huggingface_hub>=1",  # For an example, as are mlflow, optuna and safetensors.
            "hypothesis>=6.100",
            "import-linter>=2.18",
            "mlflow-skinny>=3",
            "mypy>=2.5,<2.6",  # Each minor release of a linter changes its verdicts.
            "optuna>=5.1.0",
            "pytest>=8",
            "pytest-xdist>=3.9",
            "ruff>=0.17.8,<0.18",  # Likewise.
            "safetensors>=0.4",
        ],
    },
)
