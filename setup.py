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


CPU_EXTRAS = {
    "atari": ["ale-py>=0.12.1,<0.13"],
    "crafter": ["crafter>=1.8.3,<1.9"],
    "datasets": ["zarr>=3.1.6,<4", "pyarrow>=27,<28", "imageio-ffmpeg>=0.8.2,<0.9"],
    "litert": ["ai-edge-litert>=2.4.1,<2.5"],
    "plot": ["matplotlib>=3.11,<3.12"],
    "pusht": ["gym-pusht>=0.1.8,<0.2"],
    "video": ["imageio-ffmpeg>=0.8.2,<0.9", "pygame>=2.6.1,<2.7"],
}

setup(
    name="tfwm",
    version=re.findall(r'__version__ = "(.+)"', (ROOT / "tfwm/__init__.py").read_text())[0],
    description="World-model agents, planners and offline policies in TensorFlow 2",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license_expression="MIT",
    python_requires=">=3.11,<3.13",  # dm_control's labmaze has no wheel for 3.13.
    packages=find_packages(include=["tfwm", "tfwm.*"]),
    package_data={"tfwm": ["py.typed"]},
    cmdclass={"build_py": BuildWithConfigs},
    entry_points={"console_scripts": ["tfwm = tfwm.cli.main:main"]},
    install_requires=[
        "dm_control>=1.0.54,<1.1",
        "filelock>=4.7,<5",
        "gymnasium>=1.4,<1.5",
        "h5py>=3.14,<4",
        "imageio>=2.39,<3",
        "keras>=3.16,<4",
        "mujoco>=4.2,<4.3",
        "numpy>=2.4,<3",
        "pillow>=13,<14",
        "psutil>=7.2,<8",
        "ruamel.yaml>=0.19.1,<0.20",
        "tensorboard>=2.22,<2.23",
        "tensorflow>=2.22,<2.23",
        "tensorflow-probability[tf]>=0.25,<0.26",
        "tqdm>=4.70,<5",
    ],
    extras_require={
        **CPU_EXTRAS,
        "all": sorted({name for names in CPU_EXTRAS.values() for name in names}),
        "cuda": ["tensorflow[and-cuda]>=2.22,<2.23"],
        "dev": [
            "build>=1,<2",
            "hypothesis>=6.177,<7",
            "import-linter>=2.18,<3",
            "mypy>=2.5,<2.6",
            "pytest>=9.2,<10",
            "pytest-xdist>=3.9,<4",
            "ruff>=0.17.8,<0.18",
        ],
    },
)
