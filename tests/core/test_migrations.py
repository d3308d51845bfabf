"""Each step between two formats. tests/stored has whole files from the releases."""

import copy
import json
import re
import shutil

import numpy as np
import pytest

import tfwm
from tests.helpers import ROOT, named_weights, same_weights, tiny_agent
from tests.toy_envs import Toy
from tfwm.config.keys import key_types
from tfwm.config.loading import load_config
from tfwm.config.stored import read_run_config
from tfwm.core.migrations import FORMAT_VERSION, upgrade_header
from tfwm.storage.checkpoints import Checkpoint

STORED = ROOT / "tests" / "stored"


def header_of(version):
    with np.load(STORED / f"v{version}" / "dreamer_v1" / "agent.npz") as archive:
        return json.loads(str(archive["header"]))


def upgraded(settings=(), **leaf):
    header = header_of(2)
    header["config"].update(settings)
    header["tasks"][0]["spaces"]["observation"][0] |= leaf
    return upgrade_header(header, STORED)["config"]


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_file_comes_out_with_exactly_todays_keys(version):
    header = header_of(version)
    untouched = copy.deepcopy(header)
    assert upgrade_header(header, STORED)["config"].keys() == key_types().keys()
    assert header == untouched
    run = read_run_config(STORED / f"v{version}" / "run" / "config.yaml")
    assert run.values.keys() == key_types().keys() >= set(run.chosen)


def test_no_other_module_knows_a_formats_number():
    pattern = re.compile(r"(?i)format_version\W*([<>]=?|[=!]=|=)\s*\d|\bversion [<>=!]=? \d")
    knowing = [x.name for x in (ROOT / "tfwm").rglob("*.py") if pattern.search(x.read_text())]
    assert knowing == ["migrations.py"]


@pytest.mark.parametrize(("entries", "scale"), [(2, 250), (20, 15), (100, 2)])
def test_a_vector_weighed_by_count_gets_that_number(entries, scale):
    by_count = {"world_model.vector_weights": "count"}
    assert upgraded(by_count, shape=[entries])["world_model.vector_scale"] == scale
    assert upgraded(shape=[entries])["world_model.vector_scale"] == "auto"
    chosen = by_count | {"world_model.vector_scale": 7}
    assert upgraded(chosen, shape=[entries])["world_model.vector_scale"] == 7


def test_a_layout_that_would_now_be_guessed_otherwise_is_written_down():
    flat = upgraded({"observation.frame_stacks": False}, shape=[4, 20, 20, 3], path=["arm", 0])
    assert flat["observation.layouts"] == {"arm/0": "vector"}
    table = upgraded(shape=[30, 20], kind="image")
    assert table["observation.layouts"] == {"obs": "channels_last"}
    assert upgraded()["observation.layouts"] == {}


def test_a_run_from_the_first_release_has_one_config_wherever_it_is_read(tmp_path):
    run = shutil.copytree(STORED / "v1" / "run", tmp_path / "run")
    stored = Checkpoint.read(next(run.glob("checkpoints/*"))).config
    assert (stored.world_model.vector_scale, stored.expl_hold) == (250, 1)
    assert load_config([str(run / "config.yaml")], {"logdir": stored.logdir}) == stored


def test_a_rule_that_is_gone_is_named(tmp_path):
    text = (STORED / "v2" / "run" / "config.yaml").read_text()
    assert read_run_config(STORED / "v2" / "run" / "config.yaml").retired == []
    (tmp_path / "config.yaml").write_text(text.replace("gradient: auto", "gradient: both"))
    run = read_run_config(tmp_path / "config.yaml")
    assert run.retired == ["actor_critic.gradient is auto in place of both"]
    assert run.values["actor_critic.gradient"] == "auto"


@pytest.mark.parametrize("version", [0, "2", None, FORMAT_VERSION + 1])
def test_a_version_that_no_release_wrote_is_refused(version):
    with pytest.raises(tfwm.UsageError, match="format version"):
        upgrade_header(header_of(2) | {"format_version": version}, STORED)


def test_each_weight_is_stored_with_its_own_moments(tmp_path):
    agent, name = tiny_agent(Toy()), "task/actor/0/kernel"
    assembly = agent._assembly
    optimizer = assembly.learner.behaviors["task"].optimizer
    optimizer.mean.assign(np.concatenate([weight.numpy().ravel() for weight in optimizer.weights]))
    agent.save(tmp_path)
    stored = Checkpoint.read(tmp_path / "agent.npz").weights
    assert "task/actor/optimizer/mean" not in stored
    np.testing.assert_array_equal(
        stored[f"task/actor/optimizer/mean/{name}"], named_weights(agent)[name]
    )
    assert same_weights(tfwm.load(tmp_path).get_weights(), agent.get_weights())


def test_weights_that_would_mean_something_else_are_refused(tmp_path):
    tiny_agent(Toy()).save_weights(tmp_path / "a.weights.h5")
    other = tiny_agent(Toy(), network={"activation": "relu"}, seed=1)
    before = other.get_weights()
    with pytest.raises(tfwm.UsageError, match=r"network\.activation silu, and this agent has relu"):
        other.load_weights(tmp_path / "a.weights.h5")
    assert same_weights(before, other.get_weights())
    tiny_agent(Toy(), world_model={"lr": 1}).load_weights(tmp_path / "a.weights.h5")


def test_a_removed_key_is_named_with_what_replaces_it():
    with pytest.raises(tfwm.UsageError, match=r"'top_up'\. It was removed .* updates auto"):
        load_config([], {"top_up": 0})
