"""What an earlier release's settings mean today."""

import itertools
import shutil
import types

import pytest
from ruamel.yaml import YAML

import tfwm
from tests.helpers import ROOT, cli
from tfwm.core.config import loading
from tfwm.core.config.keys import flatten, key_types, merge, to_config, to_settings
from tfwm.core.config.legacy import ADDED
from tfwm.run.resuming import Request, StoredRun
from tfwm.run.settings import StoredSettings

STORED = ROOT / "tests" / "stored"
RELEASED = YAML(typ="safe").load(STORED / "configs-0.1.0.yaml")
METHODS = [[], *([name] for name in RELEASED if "method" in RELEASED[name] and name != "defaults")]
DOMAINS = [[], ["dmc_vision"], ["dmc_proprio", "laptop"], ["atari"], ["crafter"]]
OTHERS = [["dmc_vision", "plan2explore"], ["debug"], ["mppi"], ["model_loss"]]
OTHERS += [[name, "published"] for name in ("ibc", "idql", "diffusion_bc")]


def test_every_key_since_the_release_has_a_legacy_value_and_none_is_gone():
    released = flatten(RELEASED["defaults"]).keys()
    assert released <= key_types().keys()
    assert key_types().keys() - released == ADDED.keys()


@pytest.mark.parametrize("pixels", [False, True])
def test_the_command_that_began_a_released_run_finds_it_again(pixels, monkeypatch, tmp_path):
    task = types.SimpleNamespace(spaces=types.SimpleNamespace(has_images=pixels))
    for presets in [*(a + b for a, b in itertools.product(METHODS, DOMAINS)), *OTHERS]:
        with monkeypatch.context() as patch:
            patch.setattr(loading, "_sections", lambda: RELEASED)
            merge(settings := loading.defaults(), loading.requested(presets, {}, pixels=pixels))
        config = to_config(ADDED | settings)
        provenance = types.SimpleNamespace(code={})
        checkpoint = types.SimpleNamespace(config=config, tasks=[task], provenance=provenance)
        run = StoredRun(tmp_path, StoredSettings(to_settings(config), presets, None), checkpoint)
        assert run.chosen == [], presets
        assert run.is_answer_to(Request(presets, {}))
        assert run.resume(Request(presets, {}), trust=False) == config


def test_a_released_run_takes_legacy_values_wherever_it_is_read(tmp_path):
    run = shutil.copytree(STORED / "v1" / "run", tmp_path / "run")
    configs = [tfwm.load(run).config, loading.load_config([str(run / "config.yaml")])]
    assert cli("train", "--logdir", run, "--steps", 80) == 0
    legacy = loading.defaults() | flatten(ADDED)
    for config in (*configs, tfwm.load(run).config):
        assert {key: to_settings(config)[key] for key in ADDED} == {
            key: to_settings(to_config(legacy))[key] for key in ADDED
        }
        assert not config.observation.frame_stacks
