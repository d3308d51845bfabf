"""The residual RSSM against plants whose equations are known."""

import numpy as np
import pytest
import scipy.signal
import tensorflow as tf
from numpy.testing import assert_allclose

import tfwm
from tests.helpers import RESIDUAL, RSSM, cli, named_weights, tiny_agent, toy_dataset
from tests.toy_envs import Base, Discrete, Toy, unit_box
from tfwm.models.residual import linear
from tfwm.models.residual.linear import RunningARX
from tfwm.nn.scope import Scope
from tfwm.ops.nests import each
from tfwm.ops.noise import Noise
from tfwm.storage.checkpoints import read_agent
from tfwm.train import stopping

DELAY, NOISE = 6, 0.05


def respond(actions, rng=None):
    """A first-order lag behind a dead time, from rest: the readings [T + 1, 1] around 300."""
    level = [0.0]
    for action in np.r_[np.zeros(DELAY), actions[:, 0]][: len(actions)]:
        level.append(0.8 * level[-1] + action + (rng.normal(0, NOISE) if rng else 0))
    return np.float32(level)[:, None] + 300


def log(rows, seed):
    rng = np.random.default_rng(seed)
    actions = np.float32(rng.uniform(-1, 1, (rows, 1)))
    return respond(actions, rng)[:-1], actions


def core_and_batch(env=None, **rssm):
    env = env or Toy()
    assembly = tiny_agent(env, rssm=rssm, **RESIDUAL)._assembly
    rng, shapes = np.random.default_rng(0), assembly.codecs[0].shapes
    core = assembly.learner.model.dynamics
    for weight in core.trainable_variables:
        weight.assign_add(np.float32(rng.normal(0, 0.2, weight.shape)))
    action, embed = (
        tf.constant(rng.normal(size=(3, 20, n)), "float32") for n in (shapes.action, shapes.vector)
    )
    is_first = rng.random((3, 20)) < 0.15
    is_first[:, 0] = True
    return core, action, embed, tf.constant(is_first)


def fit_arx(readings, actions, lags=(2, 2)):
    """From readings [T, D] and the actions taken at them. Also returns the lagged rows."""
    fit = RunningARX(Scope(), readings.shape[1], np.zeros(actions.shape[1], bool), *lags)
    now = np.arange(max(lags), len(readings) - 1)
    lagged = [
        np.float32(x[now[:, None] - np.arange(1 + count)].reshape(len(now), -1))
        for x, count in zip((readings, actions), lags, strict=True)
    ]
    rows = [*lagged, np.float32(readings[now + 1]), np.ones(len(now), "f")]
    for part in np.array_split(np.random.default_rng(0).permutation(len(now)), 4):
        fit.update(*(tf.constant(x[part]) for x in rows))
    return fit, rows


def test_the_running_arx_is_least_squares_and_survives_a_broken_batch():
    rng = np.random.default_rng(0)
    readings, actions = rng.normal(5, [1, 10], (2000, 2)), rng.normal(5, 0.1, (2000, 1))
    readings[2:] += 20 * actions[:-2] - 100
    fit, rows = fit_arx(readings, actions)
    fit.update(*map(tf.constant, (rows[0] + np.inf, *rows[1:])))
    design, change = np.c_[rows[0], rows[1], rows[3]], rows[2] - rows[0][:, :2]
    expected = design @ np.linalg.lstsq(np.float64(design), change, rcond=None)[0]
    np.testing.assert_allclose(fit(*rows[:2]), expected, atol=0.1)
    np.testing.assert_allclose(fit.residual_std, [1, 10], rtol=0.1)
    near, far = fit.distance(tf.fill([2, 2], 5.0), tf.constant([[5.1], [5.8]])).numpy()
    assert near < 1 < far and far / near == pytest.approx(8, rel=0.1)


def test_a_reading_beyond_its_range_is_novel_however_wild_the_transients_were():
    rng = np.random.default_rng(0)
    readings, actions = rng.uniform(-(3**0.5), 3**0.5, (2, 4000, 1))
    readings = np.c_[readings, rng.standard_t(3, 4000)]
    fit, _ = fit_arx(readings, actions)
    points = tf.constant([[1.7, 0, 0], [2.1, 0, 0], [-2.1, 0, 0], [0, 0, 2.1]])
    assert (fit.distance(points[:, :2], points[:, 2:]).numpy() > 1).tolist() == [0, 1, 1, 0]


def test_white_noise_is_faint_in_the_features_and_is_decoded_whole():
    (level, actions), rng = log(600, 0), np.random.default_rng(1)
    readings = np.float32(np.c_[level, rng.normal(size=600)])
    agent = tiny_agent(data := tfwm.Dataset.from_arrays(readings, actions), batch_size=64)
    agent.fit(data, updates=16, verbose=0)
    model = agent._assembly.learner.model
    embed = tf.constant([[0.5, 0.5]])
    features = model.features(model.dynamics.observe(model.initial(1), [[0.0]], embed, None))
    assert float(features[0, 0]) == pytest.approx(0.5) and features[0, 1] < 0.15
    np.testing.assert_allclose(model.decode_features(features)["vector"], embed, rtol=1e-5)


@pytest.mark.parametrize("gain", [0, 0.5])
def test_feedback_is_told_from_an_action_that_only_follows_its_own_past(gain):
    rng, level, push, rows = np.random.default_rng(0), 0.0, 0.0, []
    for _ in range(1000):
        push = 0.9 * push + rng.normal(0, 0.3)
        rows.append((level, push - gain * level))
        level = 0.9 * level + 0.2 * rows[-1][1] + rng.normal(0, 0.3)
    fit, _ = fit_arx(*np.split(np.array(rows), 2, 1), lags=(9, 15))
    assert bool(fit.is_closed_loop(1000.0)) == bool(gain)


def test_a_window_is_filtered_as_its_steps_are_one_by_one():
    core, action, embed, is_first = core_and_batch()
    seen = core.observe_sequence(action, embed, is_first, Noise.from_seed(0).expand(3).expand(20))
    state, features = core.initial(3), []
    for time in range(20):
        keep = 1 - tf.cast(is_first[:, time], "float32")
        state, taken = each(
            lambda x, keep=keep: x * tf.reshape(keep, [3] + [1] * (x.shape.rank - 1)),
            (state, action[:, time]),
        )
        state = core.observe(state, taken, embed[:, time], None)
        features.append(core.features(state))
    np.testing.assert_allclose(
        seen.features, np.stack(features, 1)[:, core.burn_in_rows :], atol=1e-4
    )


@pytest.mark.parametrize("gain", [0, 0.5])
def test_only_a_log_without_feedback_trains_rollouts(gain):
    rng, level, rows = np.random.default_rng(0), 0.0, []
    for _ in range(1000):
        rows.append((level, rng.normal(0, 0.3) - gain * level))
        level = 0.9 * level + 0.2 * rows[-1][1] + rng.normal(0, 0.3)
    data = tfwm.Dataset.from_arrays(*np.split(np.float32(rows), 2, 1))
    agent = tiny_agent(data, batch_size=256, **{"rssm.context": 16})
    history = agent.fit(data, updates=4, verbose=0).history
    assert (history["model/rollout_loss"][-1] == 0) == bool(gain)


def test_gradients_reach_the_context_but_not_across_a_reset():
    core, action, embed, _ = core_and_batch(context=12)
    is_first = tf.constant([[False] * 20, [False] * 20, [t == 12 for t in range(20)]])
    with tf.GradientTape() as tape:
        tape.watch(embed)
        noise = Noise.from_seed(0).expand(3).expand(20)
        last = core.observe_sequence(action, embed, is_first, noise).states.past.memory[:, -1]
    reached = np.abs(tape.gradient(last, embed)[:, 0]).max(-1)
    assert reached[:2].min() > 1e-3 and reached[2] == 0


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    data, run = tfwm.Dataset.from_arrays(*log(1500, 0)), tmp_path_factory.mktemp("run")
    sizes = {"batch_size": 16, "batch_length": 16, "rssm.context": 16, "rssm.rollout": 8}
    agent = tiny_agent(data, updates="auto", **sizes, **{"world_model.lr": 1e-3})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stopping, "_PATIENCE", 300)
        patch.setattr(stopping, "_LEAST_GAIN", 0.02)
        history = agent.fit(data, logdir=run, verbose=0).history
    return agent, data, run, history


def test_training_stops_by_itself_and_the_run_holds_the_result(trained):
    agent, _, run, history = trained
    stored = read_agent(run)
    assert 400 <= history["updates"][-1] == stored.progress.updates < 2000
    assert stored.progress.converged
    np.testing.assert_array_equal(
        stored.weights["model/residual/0/kernel"], named_weights(agent)["model/residual/0/kernel"]
    )


def test_it_finds_a_dead_time_and_goes_on_linearly_beyond_its_data(trained):
    rest, step = np.zeros((30, 1), "f"), np.ones((25, 1), "f")
    future = trained[0].imagine(respond(rest), rest, step, samples=256)
    # The step ends at 4.9, and the log's readings have a std of 1.
    np.testing.assert_allclose(future["observations"], respond(step)[1:], atol=0.25)


def test_its_intervals_hold_and_its_novelty_is_for_ignorance_and_not_for_noise(trained):
    readings, actions = (x.reshape(40, 40, 1) for x in log(1600, 1))
    given = readings[:, :20], actions[:, :19], actions[:, 19:-1]
    future = trained[0].imagine(*given, samples=64)
    inside = np.abs(future["observations"] - readings[:, 20:]) < 1.645 * future["observations_std"]
    assert 0.8 < inside.mean() < 0.99 and (future["novelty"] < 1).mean() > 0.98
    assert NOISE < future["observations_std"][:, 0].mean() < 2 * NOISE
    celsius = trained[0].imagine(given[0] - 273, *given[1:], samples=64)
    assert celsius["novelty"][:, 0].min() > 1
    assert celsius["observations_std"].mean() > 2 * future["observations_std"].mean()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["savedmodel", "litert", "onnx"])
def test_the_model_and_a_policy_export(trained, format, tmp_path):
    name = {"savedmodel": "a", "litert": "a.tflite", "onnx": "a.onnx"}[format]
    trained[0].export(tmp_path / name, format, part="model")  # Each is checked against the agent.
    agent = tiny_agent(Toy(), **RESIDUAL)
    agent.fit(Toy(), steps=80, verbose=0)
    agent.export(tmp_path / f"policy-{name}", format)
    assert len(list(tmp_path.iterdir())) >= 2


@pytest.mark.slow
def test_outcomes_with_two_modes_are_imagined_as_two():
    rng = np.random.default_rng(0)
    readings = np.float32(rng.choice([-1, 1], (3000, 1)) + rng.normal(0, 0.05, (3000, 1)))
    data = tfwm.Dataset.from_arrays(readings, np.float32(rng.uniform(-1, 1, (3000, 1))))
    agent = tiny_agent(data, batch_size=32, world_model={"lr": 1e-2})
    agent.fit(data, updates=1000, verbose=0)
    drawn = agent.imagine(np.ones((500, 1, 1)), None, np.zeros((500, 1, 1)))["observations"]
    assert np.mean(np.abs(np.abs(drawn) - 1) < 0.3) > 0.9 and 0.35 < np.mean(drawn > 0) < 0.65


@pytest.mark.slow
@pytest.mark.parametrize("behavior", ["mppi", "plan2explore", "model_loss"])
def test_every_behaviour_runs_on_it(behavior):
    env = Toy(action="mixed")
    history = tiny_agent(env, behavior, **RESIDUAL).fit(env, steps=100, verbose=0).history
    assert np.isfinite(list(history.values())).all()
    assert not any(values[-1] for name, values in history.items() if name.endswith("skipped"))


@pytest.mark.slow
def test_a_finished_command_does_not_train_again(tmp_path, monkeypatch):
    monkeypatch.setattr(stopping, "_PATIENCE", 100)
    monkeypatch.setattr(stopping, "_LEAST_GAIN", 0.9)
    np.savetxt(
        tmp_path / "log.csv", np.hstack(log(600, 0)), delimiter=",", header="y,u", comments=""
    )
    words = [
        "train",
        "--configs",
        "debug",
        "--updates=auto",
        "--logdir",
        tmp_path / "run",
    ]
    words += ["--dataset", tmp_path / "log.csv", "--dataset_args", "{observation: y, action: u}"]
    for _ in range(2):
        assert cli(*words) == 0
        assert read_agent(tmp_path / "run").progress.updates == 200


def test_what_it_cannot_take_is_named():
    with pytest.raises(tfwm.UsageError, match="cannot take an observation with images"):
        tiny_agent(Toy("image"), world_model={"dynamics": "residual"})


def test_kernels_decay_by_as_much_as_the_data_is_small():
    shares = []
    for rows in (200, 800):
        data = tfwm.Dataset.from_arrays(*log(rows, 0))
        agent = tiny_agent(data, holdout=0, world_model={"lr": 0.01})
        before = named_weights(agent)
        agent.fit(data, updates=1, verbose=0)
        after = named_weights(agent)  # The output starts at zero, so these have no gradient yet.
        name = "model/residual/0/"
        np.testing.assert_array_equal(after[name + "members"], before[name + "members"])
        shares.append(1 - np.median(after[name + "kernel"] / before[name + "kernel"]))
    np.testing.assert_allclose(shares, [0.04, 0.01], rtol=0.01)


def test_auto_yields_to_the_weights_of_a_latent_rssm(tmp_path):
    second = toy_dataset()
    source, path = tiny_agent(Toy(), **RSSM), tmp_path / "a.weights.h5"
    source.save(tmp_path / "agent")
    source.save_weights(path)
    loaded, heir = tiny_agent(second, seed=1), tiny_agent(second, init_from=tmp_path / "agent")
    loaded.load_weights(path)
    expected = {k: x for k, x in named_weights(source).items() if k.startswith("model/rssm/")}
    for agent in (loaded, heir, tfwm.load(tmp_path / "agent")):
        weights = named_weights(agent)
        assert expected and all(np.array_equal(weights[k], x) for k, x in expected.items())
    with pytest.raises(tfwm.UsageError, match="The agent needs model/"):
        tiny_agent(second, **RESIDUAL).load_weights(path)


@pytest.mark.parametrize(("kind", "unused"), [("vector", "rssm.deter"), ("image", "rssm.memory")])
def test_a_key_of_the_other_rssm_is_said_to_have_no_effect(kind, unused, caplog):
    tiny_agent(Toy(kind), rssm={"deter": 24, "memory": 6, "hidden": 24})
    assert [x.split()[0] for x in caplog.messages if "no effect" in x] == [unused]


def closed_loop_log(rows, set_points):
    """A PI controller against an unmeasured load that jumps. A unit of action is worth 2 in all."""
    rng, level, integral, load, steps = np.random.default_rng(0), 0.0, 0.0, 0.0, []
    for wanted in np.repeat(rng.uniform(-set_points, set_points, rows), 50)[:rows]:
        load = rng.normal(0, 0.5) if rng.random() < 0.02 else load
        reading = level + rng.normal(0, 0.01)
        integral += 0.05 * (wanted - reading)
        steps.append((reading, load, action := integral + 0.5 * (wanted - reading)))
        level += 0.1 * (2 * action + load - level)
    return np.split(np.float32(steps), [2], 1)


SMALL = {"batch_size": 16, "batch_length": 16, "jit": True}
SMALL |= {"rssm": {"hidden": 32, "memory": 16, "context": 48, "rollout": 32}}


@pytest.mark.slow
def test_under_feedback_it_learns_what_an_action_does_and_not_what_it_answers():
    data = tfwm.Dataset.from_arrays(*closed_loop_log(4000, set_points=1))
    agent = tiny_agent(data, **SMALL)
    agent.fit(data, updates=1500, verbose=0)
    plans = np.float32([np.zeros((20, 1)), np.full((20, 1), 0.25)])
    future = agent.imagine(np.zeros((20, 2)), np.zeros((19, 1)), plans, samples=256)
    effect = np.diff(future["observations"][:, -1, 0])
    assert effect == pytest.approx(0.5 * (1 - 0.9**20), rel=0.2)


@pytest.mark.slow
def test_a_short_log_of_a_nonlinear_plant_is_simulated_far_better_than_by_a_line():
    def tank(seed):
        rng, levels = np.random.default_rng(seed), [1.0]
        flows = np.repeat(rng.uniform(0.1, 2, 50), 16)
        for flow in flows:
            levels.append(min(levels[-1] + 0.3 * (flow - np.sqrt(levels[-1])), 2.5))
        return np.float32(levels[:-1] + rng.normal(0, 0.01, 800))[:, None], flows[:, None]

    data, (readings, actions), errors = tfwm.Dataset.from_arrays(*tank(0)), tank(1), []
    agent = tiny_agent(data, **SMALL)
    for updates in (20, 1000):  # At first there is only the linear term.
        agent.fit(data, updates=updates, verbose=0)
        future = agent.imagine(readings[:20], actions[:19], actions[19:-1], samples=32)
        errors.append(np.sqrt(np.mean((future["observations"] - readings[20:]) ** 2)))
    assert errors[1] < errors[0] / 2


@pytest.mark.slow
def test_a_label_is_remembered_for_longer_than_a_window():
    def play(seed, count, length=24):
        rng = np.random.default_rng(seed)
        labels, actions = rng.choice([-1, 1], (count, 1)), rng.integers(2, size=(count, length))
        first, last = np.eye(length)[[0, -1]]
        readings = np.float32(np.stack([labels * first, np.tile(last, (count, 1))], -1))
        return readings, actions, last * labels * (2 * actions - 1), np.tile(last > 0, (count, 1))

    flat = [x.reshape(-1, *x.shape[2:]) for x in play(0, 200)]
    data = tfwm.Dataset.from_arrays(*flat, action_space=Discrete(2))
    agent = tiny_agent(data, behavior="random", network={"units": 64}, **SMALL)
    agent.fit(data, updates=1500, verbose=0)
    readings, actions, rewards, _ = play(1, 100)
    predicted = agent.imagine(readings, actions[:, :-1], actions[:, -1:])["rewards"][:, 0]
    assert np.mean(np.sign(predicted) == rewards[:, -1]) > 0.95


def test_a_log_that_cannot_show_an_effect_is_exported_only_by_force(tmp_path):
    data = tfwm.Dataset.from_arrays(*closed_loop_log(600, set_points=0))
    agent = tiny_agent(data, behavior="random")
    agent.fit(data, updates=1, verbose=0)
    with pytest.raises(tfwm.UsageError, match=r"not exported.*--force"):
        agent.export(tmp_path / "refused")
    agent.export(tmp_path / "forced", force=True)
    assert [path.name for path in tmp_path.iterdir()] == ["forced"]


def test_behaviours_hear_the_actions_within_a_dead_time_and_no_earlier_ones():
    readings, actions = log(2000, 0)
    predictor = tiny_agent(Base(unit_box(1)))._assembly.learner.model.dynamics.predictor
    fit, _ = fit_arx(readings, actions, (predictor.lags, predictor.action_lags))
    # An action's variance is a third, and what nothing explains is the noise.
    anyway = NOISE**2 + linear._RESOLUTION * np.var(np.diff(readings[:, 0]))
    assert_allclose(fit.lag_shares[1 : 1 + DELAY], 1 / (1 + 3 * anyway), atol=0.02)
    predictor.linear.lag_shares.assign(fit.lag_shares)
    heard = predictor.muffle(each(lambda size: tf.ones([1, size]), predictor.sizes)).actions[0]
    assert_allclose(heard[:DELAY], 1)
    assert_allclose(heard[DELAY + 2 :], 0)  # The next two make up for the ridge's shrinkage.


@pytest.mark.parametrize(("momentum", "share"), [(0.0, 0.1), (0.8, 1.0)])
def test_behaviours_hear_the_last_change_clearly_only_if_it_tells_of_the_next(momentum, share):
    actions = np.random.default_rng(0).uniform(-1, 1, (2000, 1))
    readings = scipy.signal.lfilter([0, 1], np.poly([0.9, momentum]), actions, axis=0)
    predictor = tiny_agent(
        Base(unit_box(1), unit_box(1))
    )._assembly.learner.model.dynamics.predictor
    fit, _ = fit_arx(readings, actions, (predictor.lags, predictor.action_lags))
    predictor.linear.lag_shares.assign(fit.lag_shares)
    past = each(lambda size: tf.range(size, dtype=tf.float32)[None] + 5, predictor.sizes)
    assert_allclose(predictor.muffle(past).readings[0, :2], [5, 5 + share], rtol=1e-6)


def test_trust_falls_by_the_errors_that_a_future_has_drawn_and_returns_with_a_reading():
    core, action, embed, _ = core_and_batch()
    core.calibration.reach.assign(1e6)
    core.predictor.linear.extremes.assign(np.full(core.predictor.linear.extremes.shape, 1e6))
    core.predictor.linear.residual_std.assign(np.full(core.size, 0.5))
    core.mixture.sample = lambda context, noise: tf.fill([3, core.size], 2.0)
    state, noise = (
        core.observe(core.initial(3), action[:, 0], embed[:, 0], None),
        Noise(tf.range(3)),
    )
    for steps in range(4):
        assert_allclose(core.trust(state), 1 / (1 + steps), rtol=1e-6)
        state = core.imagine(state, action[:, 0], noise)
    assert_allclose(core.trust(core.observe(state, action[:, 0], embed[:, 0], None)), 1)


@pytest.mark.parametrize("reward_from", ["move", "state"])
@pytest.mark.parametrize("readings", [11, 12])
def test_the_reward_head_gets_the_squares_of_many_readings(reward_from, readings):
    env = Base(unit_box(readings), unit_box(2))
    model = tiny_agent(env, world_model={"reward_from": reward_from})._assembly.learner.model
    left, action, reached = (
        tf.fill([1, size], value)
        for size, value in [(model.feature_size, 5.0), (2, 2.0), (model.feature_size, 3.0)]
    )
    network, seen = model.reward.network, []
    model.reward.network = lambda x: seen.append(x[0]) or network(x)
    model.outcome_at(left, action, reached)
    squares = [4, 4] * (reward_from == "move") + [9] * readings if readings > 11 else []
    assert_allclose(seen[0][-len(squares) - 1 :], [3, *squares])
