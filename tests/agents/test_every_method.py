"""What depends on the learner in a long run, checked for each: resuming and overflows."""

import numpy as np
import pytest

import tfwm
from tests.helpers import METHOD_PRESETS, named_weights, same_weights, tiny_agent
from tests.toy_envs import MixedObservations
from tfwm.config.loading import load_config
from tfwm.config.registry import _BUILT_IN_METHODS

METHODS = [*METHOD_PRESETS, "mppi", "plan2explore", "model_loss"]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Episodes shorter than a training window, with every kind of field."""
    run, env = tmp_path_factory.mktemp("recorded"), MixedObservations(text=False, length=3)
    tiny_agent(env).fit(env, steps=45, verbose=0, logdir=run)
    return tfwm.load_dataset(run)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_resumed_run_equals_an_unbroken_one_and_survives_an_overflow(method, recorded, tmp_path):
    def fit(agent, updates, **options):
        return agent.fit(recorded, updates=updates, verbose=0, **options).history

    first = tiny_agent(recorded, method, holdout=0)
    fit(first, 3, logdir=tmp_path)
    fit(first, 3)
    resumed = tiny_agent(recorded, method, holdout=0)
    fit(resumed, 3, logdir=tmp_path)
    assert same_weights(first.get_weights(), resumed.get_weights())

    env = MixedObservations(text=False, length=3)  # It refuses illegal actions.
    assert tfwm.load(tmp_path).evaluate(env, 2)["returns"] == [3, 3]

    assembly = resumed._assembly
    sample = assembly.sample

    def overflowing(*arguments):
        batches = sample(*arguments)
        batches[0]["obs_arm_grip"] += np.inf
        return batches

    assembly.sample = overflowing
    history = fit(resumed, 2)
    assert max(values[-1] for name, values in history.items() if name.endswith("/skipped")) == 2
    weights = named_weights(resumed)
    assert [name for name in weights if not np.isfinite(weights[name]).all()] == []
    assembly.sample = sample
    assert np.isfinite(fit(resumed, 2)["loss"]).all()


def test_every_registered_method_has_a_preset_that_these_tests_run():
    assert {load_config([name]).method for name in METHOD_PRESETS} == set(_BUILT_IN_METHODS)
