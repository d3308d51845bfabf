"""What a user can add from outside: losses, a decoder, selectors, stored rows and small updates."""

import ast

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfwm
from tests.helpers import ROOT, RSSM, named_weights, python, random_replay, same_weights, tiny_agent
from tests.toy_envs import Toy
from tfwm.ops.nests import each

INVERSE = f"{ROOT}/examples/own_loss.py:InverseDynamics"
REWARDING = f"{ROOT}/examples/own_selector.py:Rewarding"


def numbered(rows=40):
    """One episode in which the observation is the row's number, and only one action is paid."""
    numbers = np.arange(rows, dtype=np.float32)[:, None]
    return tfwm.Dataset.from_arrays(numbers, np.sin(numbers), 1.0 * (numbers[:, 0] == 20))


class Probe(tfwm.Learner):
    """Stores each row's number plus one, and has a priority for row 7 alone."""

    window, stored_sizes = tfwm.Window(3), {"mark": 1}

    def __init__(self, scope, config, shapes):
        super().__init__()
        self.optimizer = tfwm.Optimizer(scope / "probe", [], 0.0, config.optimizer)
        self.small_rows = scope.variable("small_rows", 0, trainable=False)
        if number := config.method_args.get("small"):
            self.small_updates = tfwm.SmallUpdates(number, 5, tfwm.Window(2, observed=(0,)))

    def update(self, batch, noise):
        number, mark = batch.observation["vector"], batch.extras["mark"]
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(number)
        metrics = self.optimizer.step(tape, loss) | {
            "marked": tf.reduce_mean(tf.cast(mark > 0, tf.float32)),
            "misplaced": tf.reduce_max(tf.where(mark > 0, tf.abs(mark - number - 1), 0.0)),
            "sevens": tf.reduce_mean(tf.reduce_max(tf.cast(number == 7, tf.float32), 1)),
        }
        return tfwm.Update(metrics, tf.cast(number[..., 0] == 7, tf.float32), {"mark": number + 1})

    def small_update(self, batch, noise):
        self.small_rows.assign_add(tf.size(batch.reward, tf.int64))
        return {"small_rows": self.small_rows}

    def error(self, batch, noise):
        return tf.constant(0.0)

    def controller(self, mode):
        return tfwm.Controller(lambda rows: (), lambda carry, seen, action, noise: (action, carry))


def probed(data, **settings):
    settings = {"observation.normalize": "none", "holdout": 0, "eval_every": 20} | settings
    return tiny_agent(data, method=Probe, **settings)


def test_stored_values_and_priorities_come_back_with_their_own_rows():
    data = numbered()
    agent = probed(data, selector="prioritized", selector_args={"uniform_share": 0})
    history = agent.fit(data, updates=60, verbose=0).history
    assert history["marked"][0] < history["marked"][-1] == 1
    assert history["misplaced"] == [0, 0, 0]
    assert history["sevens"][-1] > 0.9  # Of uniform windows, 3 in 41 hold it.


def test_a_row_that_takes_anothers_place_in_the_replay_does_not_get_what_that_stored():
    class Counting(Toy):
        count = 0

        def observe(self):
            self.count += 1
            return np.full(3, self.count % 97 / 100, np.float32)

    class Wide(Probe):
        def update(self, batch, noise):
            number = batch.observation["vector"][..., :1]
            return super().update(batch._replace(observation={"vector": number}), noise)

    settings = {"replay_capacity": 16, "train_every": 1, "observation.normalize": "none"}
    agent = tiny_agent(Counting(), method=Wide, **settings)
    history = agent.fit(Counting(), steps=200, verbose=0).history
    assert 0.3 < history["marked"][-1] < 1
    np.testing.assert_allclose(history["misplaced"], 0, atol=1e-6)


def test_small_updates_follow_each_large_one_on_batches_of_their_own():
    data = numbered()
    agent = probed(data, method_args={"small": 3})
    history = agent.fit(data, updates=4, verbose=0).history
    assert history["updates"] == [4]
    assert named_weights(agent)["small_rows"] == 4 * 3 * 5 * 2
    assert history["small_rows"] == [np.mean([30, 60, 90, 120])]


def test_the_example_selector_puts_a_rare_reward_in_half_of_the_windows():
    data = numbered(400)
    settings = {"selector": REWARDING, "selector_args": {"best": 1}, "batch_size": 400}
    assembly = probed(data, **settings)._assembly
    (favoured,) = assembly.draw([[data]], np.random.default_rng(0)).batches
    (uniform,) = assembly.sample([[data]], np.random.default_rng(0))
    assert favoured["reward"].max(1).mean() == pytest.approx(0.5, abs=0.07)
    assert uniform["reward"].max(1).mean() < 0.05


class Outside(tfwm.Selector):
    def sample(self, source, count, rng):
        return np.full(count, source.held.stop)


@pytest.mark.parametrize(
    ("presets", "selector", "message"),
    [([], Outside, "whole numbers from range"), (["flow_bc"], "prioritized", "flow_bc gives none")],
)
def test_a_selector_that_cannot_work_is_refused(presets, selector, message):
    data = numbered()
    agent = (
        tiny_agent(data, *presets, selector=selector)
        if presets
        else probed(data, selector=selector)
    )
    with pytest.raises(tfwm.UsageError, match=message):
        agent.fit(data, updates=1, verbose=0)


def model_and_batch(**world_model):
    assembly = tiny_agent(Toy(), world_model=world_model, **RSSM)._assembly
    rows = assembly.sample([[random_replay(Toy())]], np.random.default_rng(0))
    return assembly.learner.model, *assembly.encode(rows)


class Constant(tfwm.Head):
    def __init__(self, scope, config, model):
        super().__init__()
        self.name_, self.rank = config.world_model.head_args.get("term", ("two", 2))

    def losses(self, batch, seen, noise):
        return {self.name_: tf.fill(batch.reward.shape[: self.rank], 2.0)}


@pytest.fixture
def untraced(monkeypatch):
    """These parts hold no variables to find, and the tests call the model eagerly."""
    monkeypatch.setattr("tfwm.agents.assembly.trace_parts", lambda assembly: None)


def test_the_loss_is_the_sum_of_the_terms_times_their_scales(untraced):
    settings = {"vector_scale": 3, "reward_scale": 5, "continue_scale": 7, "dynamics_scale": 11}
    model, batch, noise = model_and_batch(**settings, heads=[Constant], scales={"two": 13})
    loss, experience, metrics = model.loss(batch, noise)
    scales = {"vector": 3, "reward": 5, "continue": 7, "dynamics": 11, "representation": 0.5}
    expected = 2 * 13 + sum(scale * experience.losses[name] for name, scale in scales.items())
    np.testing.assert_allclose(experience.losses["total"], expected, rtol=1e-5)
    np.testing.assert_allclose([loss, metrics["two_loss"]], [np.mean(expected), 2], rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scales": {"tow": 1}}, "Did you mean 'two'"),
        ({"scales": {"reward": 1}}, "Set world_model.reward_scale"),
        ({"head_args": {"term": ("reward", 2)}}, "needs a new name"),
        ({"head_args": {"term": ("two", 1)}}, r"two of shape \(4,\)"),
    ],
)
def test_a_wrong_term_or_scale_is_named(settings, message, untraced):
    model, batch, noise = model_and_batch(heads=[Constant], **settings)
    with pytest.raises(tfwm.UsageError, match=message):
        model.loss(batch, noise)


def test_the_example_loss_reaches_the_encoder_and_the_dynamics(untraced):
    others = {f"{name}_scale": 0 for name in ("vector", "reward", "dynamics", "representation")}
    model, batch, noise = model_and_batch(heads=[INVERSE], continue_scale=0, **others)
    with tf.GradientTape() as tape:
        loss = model.loss(batch, noise)[0]
    weights = model.trainable_variables
    pairs = zip(weights, tape.gradient(loss, weights), strict=True)
    reached = {weight.name.split("/")[1] for weight, gradient in pairs if gradient is not None}
    assert reached == {"encoder", "rssm", "heads"}


class KerasDecoder(tfwm.Decoder):
    def __init__(self, scope, config, model):
        super().__init__()
        self.layer = keras.layers.Dense(model.shapes.vector)

    def __call__(self, features):
        return {"vector": self.layer(features)}


@pytest.mark.slow
def test_a_decoder_and_a_head_from_outside_are_trained_saved_and_used(tmp_path):
    own = {"decoder": KerasDecoder, "heads": [INVERSE], "stored_states": True}
    agent = tiny_agent(Toy(), world_model=own, **RSSM, selector="prioritized")
    before = named_weights(agent)
    history = agent.fit(Toy(), steps=80, verbose=0).history
    assert np.isfinite(history["model/inverse_loss"]).all()
    after = named_weights(agent)
    theirs = [name for name in after if name.startswith(("model/decoder", "model/heads"))]
    assert len(theirs) == 2 + 6 and not any(np.array_equal(before[x], after[x]) for x in theirs)
    agent._assembly.scope.variables["model/decoder/layer/0"].assign(np.zeros([32, 3]))
    seen = agent.imagine(np.zeros([1, 3]), None, np.zeros([4, 2]))["observations"]
    assert np.ptp(seen, axis=0).max() == 0  # With no kernel, this decoder ignores the state.
    agent.save(tmp_path)
    assert same_weights(tfwm.load(tmp_path).get_weights(), agent.get_weights())


def test_a_window_that_starts_from_a_stored_state_goes_on_as_the_longer_one_did():
    model, batch, noise = model_and_batch(stored_states=True)
    batch = batch._replace(is_first=batch.is_first & False)
    model.dynamics._sample = lambda parameters, noise: tf.tanh(parameters[:, :16])
    whole = model.loss(batch, noise)[1]
    later = each(lambda x: x[:, 3:], batch._replace(extras=whole.extras))
    np.testing.assert_allclose(
        model.loss(later, noise)[1].features, whole.features[:, 3:], atol=1e-5
    )
    forgetful = later._replace(extras={"state": 0 * later.extras["state"]})
    assert np.abs(model.loss(forgetful, noise)[1].features - whole.features[:, 3:]).max() > 0.01


@pytest.mark.parametrize("name", ["own_loss", "own_selector"])
def test_the_examples_use_public_names_only(name):
    nodes = list(ast.walk(ast.parse((ROOT / "examples" / f"{name}.py").read_text())))
    assert not [x for x in nodes if isinstance(x, ast.ImportFrom) and "tfwm" in x.module]
    attributes = [x for x in nodes if isinstance(x, ast.Attribute)]
    used = {x.attr for x in attributes if getattr(x.value, "id", "") == "tfwm"}
    assert used and used <= set(tfwm.__all__)


@pytest.mark.slow
def test_replicas_write_back_to_their_own_rows_and_share_the_residual_models_statistics():
    script = """if True:
        import numpy as np, tfwm, tensorflow as tf
        cpu = tf.config.list_physical_devices("CPU")[0]
        two = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, two)
        from tests.agents.test_open_learner import numbered, probed, tiny_agent
        data = numbered()
        agent = probed(data, strategy="mirrored", selector="prioritized")
        history = agent.fit(data, updates=60, verbose=0).history
        print(agent._assembly.execution.replicas, history["marked"][-1], max(history["misplaced"]))
        kernels = []
        for strategy in ("single", "mirrored"):
            agent = tiny_agent(data, strategy=strategy, holdout=0)
            agent.fit(data, updates=3, verbose=0)
            kernels.append(agent._assembly.get_weights()["model/residual/linear/covariance"])
        print(np.allclose(*kernels, atol=1e-3))
    """
    assert python("-c", script, cwd=ROOT).split() == ["2", "1.0", "0.0", "True"]
