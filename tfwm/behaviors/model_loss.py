"""ModelLoss: seek the states where one of the world model's losses is expected to be high.

Noise that nothing can predict keeps this reward high, whereas Plan2Explore's fades.
"""

import tensorflow as tf

from tfwm.behaviors.actor import Rollout
from tfwm.behaviors.explorer import Explorer
from tfwm.config.schema import Config
from tfwm.contracts import Experience, WorldModel
from tfwm.nn.heads import ScalarHead
from tfwm.nn.layers import Style
from tfwm.nn.scope import Scope
from tfwm.ops.transforms import masked_mean


class ModelLoss(Explorer):
    def __init__(self, scope: Scope, config: Config, model: WorldModel) -> None:
        settings, style = config.model_loss, Style.of(config.network)
        widths = [config.network.units] * settings.layers
        head = ScalarHead(scope / "predictor", model.feature_size, widths, "normal", style)
        super().__init__(scope, config, model, head, settings)
        self.target = settings.target

    def predictor_loss(self, experience: Experience) -> tf.Tensor:
        # A window's first step has no past, so its loss says nothing of the state.
        loss = -self.predictor(experience.features).log_prob(experience.losses[self.target])
        return masked_mean(loss[:, 1:], ~experience.batch.is_padding[:, 1:])

    def intrinsic_reward(self, rollout: Rollout) -> tf.Tensor:
        return self.predictor(rollout.features[1:]).mean()
