"""The learner that joins a world model to its behaviours."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfwm.agents.cold_start import at_rest
from tfwm.agents.masking import MaskedModel
from tfwm.agents.offset import Offset
from tfwm.config.keys import override
from tfwm.config.registry import TASK_BEHAVIORS, find_behavior
from tfwm.config.schema import Config
from tfwm.config.validation import can_decode
from tfwm.contracts import (
    Batch,
    Behavior,
    Controller,
    Experience,
    Learner,
    Metrics,
    Mode,
    Observation,
    Shapes,
    State,
    Update,
    Window,
    WorldModel,
)
from tfwm.execution.graphs import few_rows
from tfwm.models.tdmpc2 import LatentModel
from tfwm.models.world_model import DreamerModel
from tfwm.nn.optimizer import Proposal, TwoPhaseOptimizer
from tfwm.nn.scope import Scope
from tfwm.ops.nests import detach, select
from tfwm.ops.noise import Noise
from tfwm.preprocess.costs import PenaltyHead


class Belief(NamedTuple):
    """What a model-based controller carries from step to step."""

    model: State
    behavior: State
    offset: Offset | tuple[()] = ()


def make_dreamer(scope: Scope, config: Config, shapes: Shapes) -> "ModelBased":
    if not shapes.rewarded:
        config = override(config, {"world_model.reward_scale": 0})
    settings, home = config.world_model, scope / "model"
    model = DreamerModel(home, config, shapes)
    muon = model.dynamics.suited_to_muon() if settings.muon == "auto" else settings.muon
    optimizer = TwoPhaseOptimizer(
        home, [model], settings.lr, config.optimizer, muon=muon, decayed=model.dynamics
    )
    return ModelBased(scope, config, model, optimizer)


def make_tdmpc2(scope: Scope, config: Config, shapes: Shapes) -> "ModelBased":
    settings, home = config.tdmpc2, scope / "model"
    model = LatentModel(home, config, shapes)
    slower = [(model.encoder, settings.encoder_lr)]
    optimizer = TwoPhaseOptimizer(home, [model], settings.lr, config.optimizer, slower=slower)
    return ModelBased(scope, config, model, optimizer)


class ModelBased(Learner):
    """Each update trains the model, the task behaviour and the explorer on the same batch."""

    def __init__(
        self, scope: Scope, config: Config, model: WorldModel, optimizer: TwoPhaseOptimizer
    ) -> None:
        super().__init__()
        self.model, self.optimizer = model, optimizer
        self.burn_in_rows = model.burn_in_rows
        self.window = Window(self.burn_in_rows + config.batch_length)
        self.masking = MaskedModel(scope / "masks", config, model) if model.shapes.masked else None
        self.stored_sizes = model.stored_sizes
        if model.shapes.penalized and can_decode(config):
            self.penalty_head = PenaltyHead(scope / "penalty", config, model)
        roles = {"task": config.behavior, "explore": config.expl_behavior}
        self.behaviors: dict[str, Behavior] = {
            role: (scope / role).make(find_behavior(config, name), config, self.masking or model)
            for role, name in roles.items()
            if name != "greedy"
        }
        # With no rewards, ours would have only the reward head's noise to learn from.
        idles = not model.shapes.rewarded and config.behavior in TASK_BEHAVIORS
        self._idle = {"task"} if idles else set()
        self.execution = scope.execution
        if not (scope.parts or idles or any(x.trains_model for x in self.behaviors.values())):
            self.concurrent_update = self._update_concurrently

    def update(self, batch: Batch, noise: Noise) -> Update:
        self.model.update_statistics(batch)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(list(self.optimizer.weights))
            loss, experience, metrics = self._model_loss(batch, noise)
            with tape.stop_recording():
                behavior_metrics, gradients = self._update_behaviors(detach(experience), noise)
            for gradient in gradients:
                # Zero in value; its gradient is that of the behaviour's loss.
                change = experience.features - tf.stop_gradient(experience.features)
                loss += tf.reduce_sum(change * tf.stop_gradient(gradient))
        metrics |= behavior_metrics | self.optimizer.step(tape, loss)
        self.model.constrain()
        return Update(metrics, experience.losses["total"], experience.extras)

    def _update_concurrently(self, batch: Batch, noise: Noise) -> Update:
        """`update` as two compiled programs that run at the same time.

        Each filters the batch for itself. Only the model's weights are shared, and those change
        when both have ended.
        """

        def model_step(batch: Batch, noise: Noise) -> tuple[Proposal, Update]:
            with tf.GradientTape() as tape:
                loss, seen, metrics = self._model_loss(batch, noise)
            update = Update(metrics, seen.losses["total"], seen.extras)
            return self.optimizer.propose(tape, loss), update

        def behavior_steps(batch: Batch, noise: Noise) -> Metrics:
            metrics, gradients = self._update_behaviors(self._model_loss(batch, noise)[1], noise)
            assert not gradients, "A behaviour trains the model, and its trains_model is false."
            return metrics

        self.execution.compile(self.model.update_statistics)(batch)
        proposal, update = self.execution.compile(model_step)(batch, noise)
        metrics = update.metrics | self.execution.compile(behavior_steps)(batch, noise)
        metrics |= self.optimizer.accept(proposal)
        self.model.constrain()
        return update._replace(metrics=metrics)

    def error(self, batch: Batch, noise: Noise) -> tf.Tensor:
        return self.model.loss(batch, noise)[0]

    def controller(self, mode: Mode) -> Controller:
        explores = mode == "explore" and "explore" in self.behaviors
        behavior = self.behaviors["explore" if explores else "task"]
        planning = behavior.planning_needs

        def initial(rows: int | tf.Tensor) -> State:
            offset = Offset.initial(self.model, rows) if planning.offset_rate else ()
            return Belief(self.model.initial(rows), behavior.initial(rows), offset)

        def act(
            carry: State,
            observation: Observation,
            previous: tf.Tensor,
            noise: Noise,
            blind: tf.Tensor | None = None,
            **given: Any,
        ) -> tuple[tf.Tensor, State]:
            with few_rows():
                state = self.model.estimate(carry[0], previous, observation, noise.split("observe"))
                if blind is not None and planning.on_mean:
                    load = carry[2].value if carry[2] else None
                    state = select(blind, self.model.expect(carry[0], previous, load), state)
                elif blind is not None:
                    state = self._predict_missing(
                        blind, carry[0], previous, state, noise.split("coast")
                    )
                if offset := carry[2]:
                    is_first = given["anchor"].is_first
                    skips = is_first if blind is None else is_first | blind
                    move = carry[0], previous, state
                    offset = offset.update(self.model, move, planning.offset_rate, skips)
                    given["offset"] = offset.value
                if planning.on_mean:
                    now = observation, given["anchor"], given.get("forecast"), noise.split("rest")
                    state, given["anchor"] = at_rest(self.model, state, *now)
                seen = (
                    self.masking.attach(state, observation["action_mask"])
                    if self.masking
                    else state
                )
            if behavior.takes_previous:
                given["previous"] = previous
            action, memory = behavior.act(seen, carry[1], noise, sample=mode != "evaluate", **given)
            return action, Belief(state, memory, offset)

        def novelty(carry: State, action: tf.Tensor) -> tf.Tensor:
            return self.model.novelty(carry[0], action)

        controller = Controller(
            initial, act, context=behavior.default_context, coasts=True, planning=planning
        )
        return controller._replace(novelty=novelty) if self.model.knows_limits else controller

    def _model_loss(self, batch: Batch, noise: Noise) -> tuple[tf.Tensor, Experience, Metrics]:
        loss, experience, figures = self.model.loss(batch, noise.split("model"))
        metrics = {f"model/{name}": value for name, value in figures.items()}
        if self._idle:
            metrics.pop("model/reward_loss")
        return loss, experience, metrics

    def _update_behaviors(self, seen: Experience, noise: Noise) -> tuple[Metrics, list[tf.Tensor]]:
        """Also returns the gradients of those that train the model, with respect to features."""
        metrics, gradients = self.penalty_head.update(seen) if self.penalty_head else {}, []
        if self.masking:
            seen, mask_metrics = self.masking.update(seen)
            metrics |= mask_metrics
        for role, behavior in self.behaviors.items():
            if role in self._idle:
                continue
            feedback = behavior.update(seen, noise.split(role))
            prefix = "" if role == "task" else f"{role}/"
            metrics |= {prefix + name: value for name, value in feedback.metrics.items()}
            if feedback.feature_gradient is not None:
                gradients.append(feedback.feature_gradient)
        return metrics, gradients

    def _predict_missing(
        self, blind: tf.Tensor, before: State, action: tf.Tensor, observed: State, noise: Noise
    ) -> State:
        """`observed`, but for the `blind` rows [B] what the model expects of their `action`."""
        return tf.cond(
            tf.reduce_any(blind),
            lambda: select(blind, self.model.transition(before, action, noise), observed),
            lambda: observed,
        )
