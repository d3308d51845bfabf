"""Plan2Explore (Sekar et al., 2020): seek the moves whose result an ensemble disagrees on."""

import tensorflow as tf

from tfwm.behaviors.actor import Rollout
from tfwm.behaviors.explorer import Explorer
from tfwm.config.schema import Config
from tfwm.contracts import Experience, WorldModel
from tfwm.core.errors import UsageError
from tfwm.execution.loops import rate_rows
from tfwm.nn.layers import MLP, Style
from tfwm.nn.scope import Scope
from tfwm.ops.dreamer_losses import disagreement
from tfwm.ops.nests import merge_axes
from tfwm.ops.returns import same_episode
from tfwm.ops.transforms import masked_mean


class Plan2Explore(Explorer):
    def __init__(self, scope: Scope, config: Config, model: WorldModel) -> None:
        settings = config.plan2explore
        if settings.target not in model.latent_sizes:
            raise UsageError(
                f"plan2explore.target is {settings.target}, which this dynamics does not have. "
                f"Choose from: {', '.join(model.latent_sizes)}."
            )
        ensemble = MLP(
            scope / "predictor",
            model.feature_size + model.shapes.action * settings.use_action,
            [config.network.units] * settings.layers,
            model.latent_sizes[settings.target],
            Style.of(config.network),
            members=settings.members,
        )
        super().__init__(scope, config, model, ensemble, settings)
        self.config = settings

    def predict(self, features: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """States [X, Y, F] and the actions that leave them, to predictions [members, X * Y, D]."""
        return self.predictor(merge_axes(self._inputs(features, action)))

    def predictor_loss(self, experience: Experience) -> tf.Tensor:
        batch, offset = experience.batch, self.config.offset
        # The action that leaves row t is stored in row t + 1, even if the target is in row t.
        reach = max(offset, 1)
        count = batch.reward.shape[1] - reach
        predictions = self.predict(experience.features[:, :count], batch.action[:, 1 : count + 1])
        target = merge_axes(experience.latents[self.config.target][:, offset : offset + count])
        unbroken = merge_axes(same_episode(batch.is_first | batch.is_padding, reach))
        return masked_mean(0.5 * tf.reduce_sum(tf.square(predictions - target), [0, 2]), unbroken)

    def intrinsic_reward(self, rollout: Rollout) -> tf.Tensor:
        inputs = self._inputs(rollout.features[:-1], rollout.action)
        spread = rate_rows(lambda rows: disagreement(self.predictor(rows)), inputs, self.execution)
        return tf.math.log(spread + 1e-8) if self.config.log else spread

    def _inputs(self, features: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        return tf.concat([features, action], -1) if self.config.use_action else features
