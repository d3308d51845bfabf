"""What users stored with an earlier version still opens.

`tests/stored/vN` holds a tiny, untrained agent of each method in format version N. Never rewrite
one. A new release adds trained samples with `tests/stored/record.py`.
"""

import json
import shutil

import h5py
import numpy as np
import pytest

import tfwm
from tests.helpers import ROOT, cli, metrics_of

STORED = ROOT / "tests" / "stored"
VERSIONS = (1, 2)
TASK = "gym_Pendulum-v1"
OBSERVATIONS = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)
TINY = {
    "network.units": 4,
    "rssm": {"deter": 8, "hidden": 4, "stoch": 2},
    "tdmpc2": {"units": 4, "latent": 8, "encoder_units": 4},
    **{
        f"{section}.units": 4
        for section in ("diffusion", "idql", "ibc", "flow", "q_chunking", "proposal")
    },
    "precision": "float32",
}
SAMPLES = [
    (version, name)
    for version in VERSIONS
    for name in json.loads((STORED / f"v{version}" / "actions.json").read_text())
]


def actions_of(agent):
    state, actions = None, []
    for vector in OBSERVATIONS:
        image = np.resize(np.uint8(100 + 100 * vector), (16, 16, 3))
        has_image = agent.config.observation.inputs == "both"
        action, state = agent.predict(
            {"state": vector, "image": image} if has_image else vector, state
        )
        actions.append(float(action[0]))
    return actions


@pytest.mark.parametrize(("version", "name"), SAMPLES)
def test_a_saved_agent_acts_as_it_did(version, name):
    folder = STORED / f"v{version}"
    expected = json.loads((folder / "actions.json").read_text())[name]
    np.testing.assert_allclose(actions_of(tfwm.load(folder / name)), expected, atol=1e-4)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_run_resumes_with_its_episodes_and_weight_file(version, tmp_path):
    run = shutil.copytree(STORED / f"v{version}" / "run", tmp_path / "run")
    assert tfwm.load_dataset(run).steps == 80
    agent = tfwm.load(run)
    expected = actions_of(agent)
    agent.set_weights([np.zeros_like(weight) for weight in agent.get_weights()])
    agent.load_weights(STORED / f"v{version}" / "run.weights.h5")
    assert actions_of(agent) == expected
    fresh = tfwm.Agent(TASK, "debug", **TINY)  # As the program that wrote them makes it.
    if version == 1:  # Its recipe was another, and loading never changes an agent's config.
        with pytest.raises(tfwm.UsageError, match="add the preset release_0_1"):
            fresh.load_weights(STORED / "v1" / "run.weights.h5")
        fresh = tfwm.Agent(TASK, ["debug", "release_0_1"], **TINY)
    fresh.load_weights(STORED / f"v{version}" / "run.weights.h5")
    assert actions_of(fresh) == expected
    assert cli("train", "--logdir", run, "--steps", 100) == 0
    assert [record["updates"] for record in metrics_of(run)] == [4, 6]
    assert tfwm.load_dataset(run).steps == 100


def test_a_newer_format_is_refused_by_name(tmp_path, capsys):
    copy = shutil.copytree(STORED / "v1", tmp_path / "copy")
    agent = tfwm.load(copy / "run")
    with h5py.File(copy / "run.weights.h5", "r+") as file:
        file.attrs["format_version"] = 99
    for path in copy.rglob("*.npz"):
        arrays = dict(np.load(path))
        if "header" in arrays:
            arrays["header"] = json.dumps({"format_version": 99})
        np.savez(path, **arrays | {"format_version": 99})
    config = copy / "run" / "config.yaml"
    config.write_text(config.read_text().replace("format_version: 1", "format_version: 99"))
    for open_it in (
        lambda: tfwm.load(copy / "run"),
        lambda: tfwm.load(copy / "idql"),
        lambda: tfwm.load_dataset(copy / "run"),
        lambda: agent.load_weights(copy / "run.weights.h5"),
    ):
        with pytest.raises(tfwm.UsageError, match="format version 99"):
            open_it()
    assert cli("train", "--logdir", copy / "run") == 2
    assert "config.yaml has format version 99" in capsys.readouterr().err
