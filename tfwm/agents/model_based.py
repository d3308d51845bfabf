"""The learner that joins a world model to its behaviours."""

import tensorflow as tf

from tfwm.agents.registry import find_behavior
from tfwm.behaviors.mppi import MPPI
from tfwm.behaviors.q_prior import QPrior
from tfwm.core.config.schema import Config
from tfwm.models.tdmpc2 import LatentModel
from tfwm.models.world_model import RSSMWorldModel
from tfwm.nn.contracts import (
    Batch,
    Behavior,
    Controller,
    Learner,
    Metrics,
    Mode,
    Observation,
    Shapes,
    State,
    Window,
    WorldModel,
)
from tfwm.nn.execution import few_rows
from tfwm.nn.optimizer import Optimizer
from tfwm.nn.scope import Scope
from tfwm.ops.nests import detach
from tfwm.ops.noise import Noise


class ModelBased(Learner):
    """Each update trains the model, the task behaviour and the explorer on the same batch."""

    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__()
        self.window = Window(config.batch_length)
        self.model: WorldModel
        if config.method == "tdmpc2":
            self.model = model = LatentModel(scope / "model", config, shapes)
            lr, slower = config.tdmpc2.lr, [(model.encoder, config.tdmpc2.encoder_lr)]
            muon = False
        else:
            self.model = RSSMWorldModel(scope / "model", config, shapes)
            lr, slower, muon = config.world_model.lr, [], config.world_model.muon
        self.optimizer = Optimizer(
            scope / "model", [self.model], lr, config.optimizer, slower=slower, muon=muon
        )
        self.behaviors = {"task": self._build(scope / "task", config, config.behavior)}
        if config.expl_behavior != "greedy":
            self.behaviors["explore"] = self._build(scope / "explore", config, config.expl_behavior)

    def update(self, batch: Batch, noise: Noise) -> Metrics:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(list(self.optimizer.weights))
            loss, experience, model_metrics = self.model.loss(batch, noise.split("model"))
            metrics = {f"model/{name}": value for name, value in model_metrics.items()}
            for role, behavior in self.behaviors.items():
                with tape.stop_recording():
                    feedback = behavior.update(detach(experience), noise.split(role))
                prefix = "" if role == "task" else f"{role}/"
                metrics |= {prefix + name: value for name, value in feedback.metrics.items()}
                if feedback.feature_gradient is not None:
                    # Zero in value; its gradient is that of the behaviour's loss.
                    change = experience.features - tf.stop_gradient(experience.features)
                    loss += tf.reduce_sum(change * tf.stop_gradient(feedback.feature_gradient))
        metrics |= self.optimizer.step(tape, loss)
        self.model.constrain()
        return metrics

    def error(self, batch: Batch, noise: Noise) -> tf.Tensor:
        return self.model.loss(batch, noise)[0]

    def controller(self, mode: Mode) -> Controller:
        explores = mode == "explore" and "explore" in self.behaviors
        behavior = self.behaviors["explore" if explores else "task"]

        def initial(rows: int | tf.Tensor) -> State:
            return self.model.initial(rows), behavior.initial(rows)

        def act(
            carry: State, observation: Observation, previous: tf.Tensor, noise: Noise
        ) -> tuple[tf.Tensor, State]:
            with few_rows():
                state = self.model.estimate(carry[0], previous, observation, noise.split("observe"))
            action, own = behavior.act(state, carry[1], noise, sample=mode != "evaluate")
            return action, (state, own)

        return Controller(initial, act)

    def _build(self, scope: Scope, config: Config, name: str) -> Behavior:
        if name not in ("actor_critic", "mppi"):
            return find_behavior(name)(scope, config, self.model)
        # The planner has no weights of its own, so a run can switch it on or off afterwards.
        make_guide = QPrior if config.method == "tdmpc2" else find_behavior("actor_critic")
        guide = make_guide(scope, config, self.model)
        return MPPI(config, self.model, guide) if name == "mppi" else guide
