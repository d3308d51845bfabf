"""The learners through the `Learner` contract."""

import numpy as np
import pytest
import tensorflow as tf

from tfwm.config.loading import load_config
from tfwm.config.registry import find_learner
from tfwm.contracts import Batch, Shapes, Update
from tfwm.core.errors import UsageError
from tfwm.execution.graphs import Execution
from tfwm.nn.encoders import ImageEncoder
from tfwm.nn.layers import drop
from tfwm.nn.scope import Scope
from tfwm.offline import search
from tfwm.offline.energy_optimizers import Autoregressive, Langevin, energy_optimizer
from tfwm.offline.ranking import Mixture
from tfwm.offline.residual import SpectralDense
from tfwm.ops.noise import Noise

ROWS = 4
VECTORS = Shapes(3, None, 2, (), (0.5,))
SCALAR = Shapes(3, None, 1, (), (0.5,))
IMAGES = Shapes(3, (16, 16, 3), 2, (), (0.5,))
MIXED = Shapes(3, None, 1, (3,), (0.5,))
OPTIMIZERS = ["derivative_free", "autoregressive", "langevin"]
VARIANTS = ["diffusion_bc", "flow_bc", "idql", "q_chunking", "ranking", *OPTIMIZERS]
CHUNKS = {"chunk": 3, "execute": 2}


def build(variant, shapes=VECTORS, execution=None, **settings):
    """A tiny learner, and its variables by name."""
    method = "ibc" if variant in ("ranking", *OPTIMIZERS) else variant
    if method == "ibc":
        settings["ibc"] = {"optimizer": variant, **settings.get("ibc", {})}
    scope = Scope(execution=execution or Execution())
    config = load_config([method, "debug"], settings)
    return find_learner(config)(scope, config, shapes), scope.registry


def snapshot(variables):
    return {name: variable.numpy() for name, variable in variables.items()}


def changed(before, variables):
    return {name for name, value in snapshot(variables).items() if (value != before[name]).any()}


def noise(rows=ROWS):
    return Noise.from_seed(0).expand(rows)


def observe(shapes, *leading, seed=0):
    rng, sizes = np.random.default_rng(seed), {"vector": (shapes.vector,), "image": shapes.image}
    return {
        name: tf.constant(rng.normal(size=(*leading, *size)), tf.float32)
        for name, size in sizes.items()
        if size
    }


def random_batch(learner, seed=0):
    length, observed = learner.window
    rng, never = np.random.default_rng(seed), tf.zeros([ROWS, length], tf.bool)
    action = tf.constant(rng.uniform(-1, 1, (ROWS, length, learner.shapes.action)), tf.float32)
    observation = observe(learner.shapes, ROWS, len(observed), seed=seed)
    return Batch(observation, action, action[..., 0], never, never, never)


def metrics_of(learner, batch):
    result = learner.update(batch, noise())
    return result.metrics if isinstance(result, Update) else result


def act(learner, observation, noise, mode="evaluate"):
    controller = learner.controller(mode)
    return controller.act(controller.initial(tf.shape(noise.keys)[0]), observation, None, noise)[0]


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_update_trains_every_network_and_nothing_else_changes_one(variant):
    learner, variables = build(variant, IMAGES, offline=CHUNKS, ibc={"spectral_norm": True})
    before, batch = snapshot(variables), random_batch(learner)
    assert learner.error(batch, noise()) > 0
    act(learner, observe(IMAGES, ROWS), noise(), "sample")
    assert not changed(before, variables)

    learner.update(batch, noise())
    kernels = {name for name in variables if name.endswith(("kernel", "context/direction"))}
    assert kernels <= changed(before, variables)


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_episodes_last_row_teaches_nothing(variant):
    learner, variables = build(variant, offline=CHUNKS)
    before = snapshot(variables)
    batch = random_batch(learner)._replace(is_first=tf.constant([[0, 1, 0, 0]] * ROWS) > 0)
    learner.update(batch, noise())
    assert {name.rsplit("/")[-1] for name in changed(before, variables)} == {"iterations"}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_batch_of_unknown_size_acts_as_its_rows_do_alone(variant):
    learner, _ = build(variant, offline=CHUNKS)
    signature = [tf.TensorSpec([None, 3]), tf.TensorSpec([None], tf.int32)]

    @tf.function(input_signature=signature, autograph=False)
    def policy(vector, keys):
        return act(learner, {"vector": vector}, Noise(keys), "sample")

    vector, keys = observe(VECTORS, ROWS)["vector"], noise().keys
    together = policy(vector, keys)
    alone = [policy(vector[row, None], keys[row, None])[0] for row in range(ROWS)]
    np.testing.assert_allclose(together, alone, atol=1e-3)
    assert np.abs(together).max() <= 1
    assert not np.allclose(together, policy(vector, keys + 1))


@pytest.mark.parametrize("variant", VARIANTS)
def test_only_the_averaged_weights_act(variant):
    learner, variables = build(variant)

    def after_negating(averaged):
        for name, variable in variables.items():
            if name.endswith("kernel") and ("average" in name) == averaged:
                variable.assign(-variable)
        return act(learner, observe(VECTORS, ROWS), noise())

    original = act(learner, observe(VECTORS, ROWS), noise())
    np.testing.assert_array_equal(after_negating(averaged=False), original)
    assert not np.allclose(after_negating(averaged=True), original)


@pytest.mark.parametrize("variant", ["diffusion_bc", "flow_bc", *OPTIMIZERS])
def test_an_image_is_encoded_once(variant, monkeypatch):
    learner, _ = build(variant, IMAGES)
    encode, rows = ImageEncoder.__call__, []
    monkeypatch.setattr(
        ImageEncoder, "__call__", lambda self, x: rows.append(len(x)) or encode(self, x)
    )
    learner.update(random_batch(learner), noise())
    act(learner, observe(IMAGES, ROWS), noise())
    assert rows == [ROWS, ROWS]


@pytest.mark.parametrize("dtype", [tf.bfloat16, tf.float16], ids=["bfloat16", "float16"])
@pytest.mark.parametrize("variant", ["idql", "q_chunking", "ranking", "langevin"])
def test_half_precision_agrees_with_float32(variant, dtype):
    settings = {"diffusion": {"dropout": 0.1}, "ibc": {"spectral_norm": True}}
    full, half = (build(variant, VECTORS, Execution(d), **settings)[0] for d in (tf.float32, dtype))
    expected, actual = (metrics_of(one, random_batch(full)) for one in (full, half))
    for name in (name for name in expected if name.endswith("loss")):
        np.testing.assert_allclose(actual[name], expected[name], rtol=0.1)
    assert act(half, observe(VECTORS, ROWS), noise()).dtype == tf.float32


@pytest.mark.parametrize("variant", [*VARIANTS[:5], "derivative_free"])
def test_choices_come_out_one_hot(variant):
    learner, _ = build(variant, MIXED, offline=CHUNKS)
    action = act(learner, observe(MIXED, ROWS), noise())
    np.testing.assert_array_equal(np.sort(action[:, 1:]), [[0, 0, 1]] * ROWS)


@pytest.mark.parametrize("variant", ["autoregressive", "langevin"])
def test_continuous_optimizers_refuse_choices(variant):
    with pytest.raises(UsageError, match="derivative_free, or use diffusion_bc"):
        build(variant, MIXED)


@pytest.mark.parametrize(
    ("shapes", "chunk", "expected"),
    [
        (SCALAR, 1, "DerivativeFree"),
        (SCALAR, 2, "Langevin"),
        (VECTORS, 1, "Langevin"),
        (MIXED, 8, "DerivativeFree"),
    ],
)
def test_auto_goes_by_the_size_of_a_chunk(shapes, chunk, expected):
    config = load_config(["ibc"], {"offline": {"chunk": chunk}, "ibc": {"optimizer": "auto"}})
    assert type(energy_optimizer(config, shapes)).__name__ == expected


@pytest.mark.parametrize("section", ["diffusion", "flow"])
def test_dropout_is_for_updates_only(section):
    plain, dropping = (build(f"{section}_bc", **{section: {"dropout": p}})[0] for p in (0, 0.5))
    batch, observation = random_batch(plain), observe(VECTORS, ROWS)
    assert plain.error(batch, noise()) == dropping.error(batch, noise())
    np.testing.assert_array_equal(*(act(one, observation, noise()) for one in (plain, dropping)))
    losses = [one.update(batch, noise())["actor/loss"] for one in (plain, dropping)]
    assert losses[0] != losses[1]


def test_dropout_keeps_the_mean():
    dropped = drop(tf.ones([ROWS, 5000]), 0.2, noise()).numpy()
    np.testing.assert_allclose([np.mean(dropped == 0), dropped.mean()], [0.2, 1], atol=0.02)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [("expectile", 0.9 * 2**2), ("quantile", 0.9 * 2), ("exponential", np.e - 1)],
)
def test_q_regresses_on_the_updated_value_which_follows_the_lower_target(loss, expected):
    section = {"loss": loss, "expectile": 0.9, "sharpness": 0.5, "resample_weight": 0.6, "lr": 0.1}
    learner, variables = build("idql", idql=section, offline={"reward_shift": -1})
    for name, bias in {"value": [1], "q": [[[0]], [[2]]], "q/average": [[[5]], [[3]]]}.items():
        variables[f"{name}/out/kernel"].assign(0 * variables[f"{name}/out/kernel"])
        variables[f"{name}/out/bias"].assign(bias)
    batch = random_batch(learner)
    metrics = metrics_of(learner, batch)
    np.testing.assert_allclose(metrics["value/loss"], expected, rtol=1e-5)
    reached = {"vector": batch.observation["vector"][:, 1]}
    target = batch.reward[:, 1] - 1 + 0.5 * learner.value(reached)
    np.testing.assert_allclose(metrics["q/loss"], np.mean([target**2, (target - 2) ** 2]), 1e-5)


@pytest.mark.parametrize("method", ["idql", "q_chunking"])
def test_rewards_reach_q_alone_in_one_update(method):
    (first, variables), (second, others) = build(method), build(method)
    batch = random_batch(first)
    first.update(batch, noise())
    second.update(batch._replace(reward=batch.reward + 5), noise())
    assert {name.split("/")[0] for name in changed(snapshot(variables), others)} == {"q"}


@pytest.mark.parametrize("method", ["idql", "q_chunking"])
def test_q_does_not_bootstrap_from_padding(method):
    learner, _ = build(method, offline={"chunk": 1, "execute": 1})
    batch = random_batch(learner)._replace(is_padding=tf.constant([[False, True]] * ROWS))
    metrics = metrics_of(learner, batch)
    assert metrics["q/grad_norm"] == 0
    assert metrics["actor/grad_norm"] > 0


@pytest.mark.parametrize(
    ("mode", "settings", "shares"),
    [
        ("evaluate", {}, [0, 1, 0, 0]),
        ("explore", {"explore": "argmax"}, [0, 1, 0, 0]),
        ("explore", {}, [0.15, 0.35, 0.35, 0.15]),
        ("sample", {}, [0.15, 0.35, 0.35, 0.15]),
        ("sample", {"resample_weight": 0.9}, [0.05, 0.45, 0.45, 0.05]),
        ("sample", {"loss": "quantile"}, [0.225, 0.175, 0.525, 0.075]),
        ("sample", {"loss": "exponential"}, [0.160, 0.471, 0.263, 0.105]),
    ],
)
def test_idql_chooses_among_its_samples(mode, settings, shares):
    learner, _ = build("idql", idql={"expectile": 0.7, **settings})
    rows = 4000
    learner.actor.sample = lambda *_: tf.tile([[[0.0], [0.1], [0.2], [0.3]]], [rows, 1, 2])
    learner.q.ema = lambda *_: tf.tile([[[1.0, 3, 9, 0]], [[9, 9, 2, 9]]], [1, rows, 1])
    learner.value = lambda _: tf.fill([rows], 1.5)
    chosen = np.rint(10 * act(learner, {}, noise(rows), mode)[:, 0]).astype(int)
    np.testing.assert_allclose(np.bincount(chosen, minlength=4) / rows, shares, atol=0.03)


def test_a_resampling_weight_must_leave_every_sample_a_chance():
    with pytest.raises(UsageError, match=r"resample_weight is 2.*below 1"):
        build("idql", idql={"resample_weight": 2})
    build("idql", idql={"resample_weight": 2, "loss": "exponential"})


def scripted_q_chunking():
    """Its samples are 0, 0.1 and 0.2 throughout. The live critics favour 0.1, the targets 0.2."""
    learner, variables = build("q_chunking", offline=CHUNKS | {"reward_shift": -1})
    learner.actor.sample = lambda *_: tf.tile([[[0.0], [0.1], [0.2]]], [ROWS, 1, 6])
    live = learner.q.live

    def table(values):
        return lambda _, x: tf.gather(values, np.rint(10 * x[..., 0]).astype(int), axis=1)

    # Neither one critic, nor the lower or the higher of the two, agrees with their mean.
    choose = table([[9.0, 7, 0], [0, 4, 5]])
    learner.q.live = lambda seen, x: live(seen, x) if x.shape[1] == 1 else choose(seen, x)
    learner.q.ema = table([[9.0, 2, 8], [0, 6, 3]])
    return learner, variables


def test_q_chunking_backs_up_the_executed_rewards_and_the_mean_target_of_the_best_sample():
    learner, variables = scripted_q_chunking()
    variables["q/out/kernel"].assign(0 * variables["q/out/kernel"])
    variables["q/out/bias"].assign([[[0]], [[2]]])
    batch = random_batch(learner)
    target = batch.reward[:, 1] - 1 + 0.5 * (batch.reward[:, 2] - 1) + 0.25 * (2 + 6) / 2
    loss = metrics_of(learner, batch)["q/loss"]
    np.testing.assert_allclose(loss, np.mean([target**2, (target - 2) ** 2]), 1e-5)


@pytest.mark.parametrize("mode", ["evaluate", "sample"])
def test_q_chunking_takes_the_sample_that_the_target_critics_favour(mode):
    np.testing.assert_allclose(act(scripted_q_chunking()[0], {}, noise(), mode), 0.2)


@pytest.mark.parametrize(("mode", "spread"), [("evaluate", 0), ("sample", 0.05)])
def test_the_energy_reweighs_the_proposal_and_evaluation_drops_its_noise(mode, spread):
    learner, rows = build("ranking", SCALAR, ibc={"samples": 64})[0], 2000
    parts = tf.math.log([0.5, 0.5]), [[-0.5], [0.5]], [[0.05], [0.05]]
    learner.proposal.ema = lambda _: Mixture(*(tf.repeat([x], rows, 0) for x in parts))
    learner.energy.ema = lambda context, x: np.log(3) * tf.cast(x > 0, tf.float32)
    learner.energy.ema.context = lambda _: None
    actions = act(learner, {}, noise(rows), mode).numpy()
    np.testing.assert_allclose(np.mean(actions > 0), 0.25, atol=0.03)
    np.testing.assert_allclose(np.std(abs(actions)), spread, atol=0.005)


def test_the_proposal_learns_nothing_from_the_energy():
    (first, variables), (second, others) = build("ranking"), build("ranking")
    others["energy/out/kernel"].assign(30 * others["energy/out/kernel"])
    for learner in (first, second):
        learner.update(random_batch(learner), noise())
    assert {name.split("/")[0] for name in changed(snapshot(variables), others)} == {"energy"}


def test_the_gradient_penalty_reaches_the_weights():
    def gradient_norm(penalty):
        learner, variables = build("langevin", ibc={"gradient_penalty": penalty})
        variables["energy/out/kernel"].assign(30 * variables["energy/out/kernel"])
        return learner.update(random_batch(learner), noise())["energy/grad_norm"]

    assert gradient_norm(100) > 2 * gradient_norm(0)


def test_no_gradient_passes_through_the_counter_examples():
    (learner, _), (frozen, _) = build("langevin"), build("langevin")
    find = frozen.search.contrast
    frozen.search.contrast = lambda *arguments: tf.constant(find(*arguments).numpy())
    metrics = [one.update(random_batch(one), noise()) for one in (learner, frozen)]
    assert metrics[0]["energy/grad_norm"] == metrics[1]["energy/grad_norm"]


def test_langevin_samples_settle_in_minima_no_steeper_than_the_penalty_allows():
    def energy(chunks):
        return tf.reduce_sum(abs(abs(chunks) - 0.5), -1)

    optimizer = Langevin(load_config(["ibc"]), VECTORS)
    samples = optimizer.minimize(energy, noise(200), sample=True).numpy()
    assert np.mean(abs(abs(samples) - 0.5) < 0.02) > 0.95
    assert 0.3 < np.mean(samples > 0) < 0.7


@pytest.mark.parametrize(
    ("settings", "training", "acting"),
    [({}, 0.5, 0.5), ({"acting_noise": 0}, 0.5, 0), ({"polish_noise": 1}, 0.5, 1.25**0.5)],
)
def test_each_langevin_chain_has_its_own_noise(settings, training, acting, monkeypatch):
    monkeypatch.setattr(search, "uniform", lambda noise, *shape: 0 * noise.uniform(*shape))
    section = {"langevin_steps": 2, "langevin_rate": 0.1, "polish_rate": 0.1, "langevin_noise": 0.5}
    optimizer, rows = (
        Langevin(load_config(["ibc"], {"ibc": section | settings}), SCALAR),
        noise(2000),
    )

    def flat(chunks):
        return 0 * chunks[..., 0]

    wrong = optimizer.contrast(flat, tf.zeros([2000, 1]), rows)[:, 1:]
    spreads = np.std(wrong), np.std(optimizer.minimize(flat, rows, sample=True))
    np.testing.assert_allclose(spreads, [0.1 * training, 0.1 * acting], atol=0.005)


def test_autoregressive_counter_examples_differ_in_one_entry_and_hide_the_later_ones():
    optimizer = Autoregressive(load_config(["ibc"]), Shapes(1, None, 3, (), (0.5,)))
    contrast = optimizer.contrast(None, tf.fill([16, 3], 0.5), noise(16)).numpy()
    entries = contrast[:, 0, 3:].argmax(-1)
    assert set(entries) == {0, 1, 2}
    for values, entry in zip(contrast[..., :3], entries, strict=True):
        assert (values[:, :entry] == 0.5).all() and values[0, entry] == 0.5
        assert (values[1:, entry] != 0.5).all()
        assert not values[:, entry + 1 :].any()


def test_autoregressive_entries_agree_on_a_mode():
    def energy(question):
        first, second, about_first, about_second = tf.unstack(question, axis=-1)
        return 300 * (about_first * (abs(first) - 0.5) ** 2 + about_second * (first + second) ** 2)

    optimizer = Autoregressive(load_config(["ibc"]), VECTORS)
    first, second = optimizer.minimize(energy, noise(32), sample=False).numpy().T
    assert set(np.sign(first)) == {-1, 1}
    np.testing.assert_allclose(second, -0.5 * np.sign(first), atol=0.05)


def test_spectral_norm_converges_and_passes_gradients_through_its_estimate():
    layer = SpectralDense(Scope(), 5, 3, "glorot")
    for _ in range(50):
        layer.refine()
    with tf.GradientTape() as tape:
        matrix = layer(tf.eye(5))
    np.testing.assert_allclose(np.linalg.norm(matrix, 2), 1, atol=1e-4)
    # Scaling the kernel changes nothing, so the gradient has no part along it.
    assert abs(np.sum(tape.gradient(matrix, layer.kernel) * layer.kernel)) < 1e-5


@pytest.mark.parametrize(("online", "steps"), [(False, 70), (True, 0)])
def test_the_rate_decays_unless_fine_tuning_follows(online, steps):
    assert build("idql", updates=70, online=online)[0].q.optimizer.decay_steps == steps
