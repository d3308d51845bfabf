import json
import os
import sys

import imageio.v3 as imageio
import numpy as np
import pytest

import tfwm
from tests.helpers import ROOT, TOY, TOYS, cli, metrics_of, python, tiny_agent, train_words
from tfwm.config.loading import load_config
from tfwm.train.videos import open_loop_video

DRAWN = f"{TOYS}:Drawn"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("cli") / "run"
    images = ("--observation.inputs", "both", "--observation.image_size", 16)
    words = train_words(path, *images, "--task_args.render_mode", "rgb_array", task=DRAWN)
    assert cli(*words) == 0
    return path


@pytest.mark.parametrize(
    ("line", "nearest"),
    [
        ("train --configs dmc_vison", "'dmc_vision'"),
        ("train --task gym_Pendulum-v1 --stpes 10", "'steps'"),
        ("train --task dmc_walker_wlak", "dmc_walker_walk"),
        ("train --task gym_Pendulm-v1", "Pendulum-v1"),
        ("train --task gym_Pendulum-v1 --expl_behavior plan2explor", "'plan2explore'"),
        ("train --configs tdmpc2 plan2explore --task gym_Pendulum-v1", "RSSM"),
        ("train --configs idql --task gym_Pendulum-v1", "dataset"),
        ("train --task gym_Pendulum-v1 --init_from nowhere", "does not exist"),
        ("train", "--task"),
        ("trian", "'train'"),
        ("eval run --episode 3", "'--episodes'"),
        ("eval nowhere", "does not exist"),
        ("export nowhere out", "does not exist"),
        ("eval run --task_args.g 1 --episode 3", "'--episodes'"),
        ("plot nowhere", "not a run directory"),
        ("compare nowhere", "not a run directory"),
        ("report nowhere", "not a run directory"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(
    line, nearest, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert cli(*line.split()) == 2
    output = capsys.readouterr()
    assert nearest in output.err and len(output.err.splitlines()) == 1 and not output.out
    assert not list(tmp_path.iterdir())


def test_help_and_mistakes_never_wait_for_tensorflow():
    script = """if True:
        import contextlib, sys
        from tfwm.cli.main import main
        with contextlib.suppress(SystemExit):
            main(["train", "--help"])
        assert "numpy" not in sys.modules
        for line in ("train --task dmc_walker_wlak", "eval nowhere", "configs", "plot nowhere"):
            main(line.split())
        for line in ("compare nowhere", "report nowhere", "sweep --logdir nowhere"):
            main(line.split())
        assert "tensorflow" not in sys.modules
    """
    assert "--configs dmc_vision plan2explore" in python("-c", script, cwd=ROOT)


def test_a_missing_extra_is_named_with_its_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "crafter", None)
    assert cli("train", "--configs", "crafter") == 2
    assert 'pip install ".[crafter]"' in capsys.readouterr().err


def test_configs_prints_a_file_that_gives_the_same_config(tmp_path, capsys):
    assert cli("configs", "dmc_proprio", "tdmpc2") == 0
    (tmp_path / "resolved.yaml").write_text(capsys.readouterr().out)
    assert load_config([str(tmp_path / "resolved.yaml")]) == load_config(["dmc_proprio", "tdmpc2"])


def test_the_default_logdir_is_named_after_task_presets_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (
        cli("train", "--configs", "Random", "debug", "--task", TOY, "--seed", 3, "--steps", 0) == 0
    )
    assert (tmp_path / "logdir" / "toy_envs_Toy-debug-random-seed3" / "config.yaml").exists()


def test_a_pixel_run_films_its_policy_and_its_predictions(run):
    policy = imageio.imread(run / "videos" / "policy-000000200.gif", index=None)
    assert policy.shape[1:] == (32, 32, 3)
    open_loop = imageio.imread(run / "videos" / "open_loop-000000200.gif", index=None)
    assert open_loop.shape == (25, 3 * 16, 6 * 16, 3)


def test_the_open_loop_video_predicts_from_five_frames_and_the_actions(run):
    imagination, data = tfwm.load(run)._assembly.imagination, tfwm.load_dataset(run)
    video = open_loop_video(imagination, data, np.random.default_rng(0))
    truth, model, error = np.split(video.astype(int), 3, 1)
    np.testing.assert_array_equal(error, (model - truth + 255) // 2)

    def predicted(key, start):
        rows = data.sample(64, 8, np.random.default_rng(0))
        rows[key][:, start:] = 255
        return imagination.open_loop(rows, 5, np.random.default_rng(0))["obs_image"]

    np.testing.assert_array_equal(predicted("obs_image", 8), predicted("obs_image", 5))
    assert not np.array_equal(predicted("obs_image", 8), predicted("obs_image", 4))
    assert not np.array_equal(predicted("obs_image", 8), predicted("action", 6))


def test_a_failing_video_warns_once_and_training_goes_on(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("imageio.v3.imwrite", lambda *_, **__: 1 / 0)
    options = ("--task_args.observation", "image", "--observation.image_size", 16)
    assert cli(*train_words(tmp_path, *options, "--prefill", 1000)) == 0
    assert capsys.readouterr().err.count("without videos") == 1
    assert metrics_of(tmp_path)[-1]["step"] == 200


@pytest.mark.parametrize(("name", "options"), [("a.gif", []), ("b.mp4", ["--behavior", "mppi"])])
def test_eval_prints_one_json_object_and_a_video(run, tmp_path, capsys, name, options):
    words = ["eval", run, "--episodes", 3, "--json", "--video", tmp_path / name, *options]
    assert cli(*words, "--checkpoint", "best") == 0
    result = json.loads(capsys.readouterr().out)
    assert result.keys() == {"mean_return", "std_return", "episodes", "returns"}
    assert result["mean_return"] == np.mean(result["returns"]) and len(result["returns"]) == 3
    assert imageio.imread(tmp_path / name, index=None).shape[1:] == (32, 32, 3)


def test_eval_refuses_a_task_that_does_not_fit(run, capsys):
    assert cli("eval", run, "--task", "gym_Pendulum-v1") == 2
    assert "(vector [2]), but that of the environment is (vector [1])" in capsys.readouterr().err


def test_eval_tests_on_a_changed_plant(run, capsys):
    def mean_return(*words):
        assert cli("eval", run, "--episodes", 1, "--json", *words) == 0
        return json.loads(capsys.readouterr().out)["mean_return"]

    # A step pays at most 1, and the run's episodes have 20.
    assert mean_return("--task_args.length", 2) == mean_return("--task-args", "{length: 2}") <= 2
    assert cli("eval", run, "--task_args.lenght", 2) == 2
    assert "Did you mean 'length'" in capsys.readouterr().err


def test_evaluate_films_its_first_episode_or_says_why_not(run, tmp_path):
    agent = tfwm.load(run)
    assert agent.evaluate(episodes=2, video=tmp_path / "a.gif") == agent.evaluate(episodes=2)
    assert imageio.imread(tmp_path / "a.gif", index=None).shape[1:] == (32, 32, 3)
    with pytest.raises(tfwm.UsageError, match="cannot render"):
        tiny_agent(TOY).evaluate(video=tmp_path / "b.gif")
    assert not (tmp_path / "b.gif").exists()


@pytest.mark.slow
@pytest.mark.parametrize("domain", ["dmc_vision", "dmc_proprio", "atari", "crafter"])
def test_each_domain_trains_without_a_display(domain, tmp_path):
    hidden = {
        name: value for name, value in os.environ.items() if name not in ("DISPLAY", "MUJOCO_GL")
    }
    words = ["--configs", domain, "plan2explore", "debug", "--logdir", tmp_path]
    python(ROOT / "train.py", *words, env=hidden)
    last = metrics_of(tmp_path)[-1]
    assert last["step"] >= 200 and last["updates"] > 2 and "eval_return" in last
    assert (tmp_path / "videos").exists() == (domain != "dmc_proprio")
