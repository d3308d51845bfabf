"""A dynamics core with its encoder and heads: the world model of the Dreamer family."""

from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf

from tfwm.config.dynamics import choose_dynamics
from tfwm.config.imports import import_callable
from tfwm.config.schema import Config
from tfwm.config.values import Scale, coerce
from tfwm.contracts import (
    Batch,
    Decoder,
    Experience,
    Head,
    Losses,
    Metrics,
    Observation,
    Shapes,
    State,
    Trajectory,
    WorldModel,
)
from tfwm.core.errors import UsageError, suggest
from tfwm.models.decoders import StandardDecoder
from tfwm.models.heads import BarlowTwins, ContinueHead, Reconstruction, RewardHead
from tfwm.models.residual.rssm import Readout, ResidualRSSM
from tfwm.models.rssm import RSSM
from tfwm.nn.encoders import make_encoder
from tfwm.nn.scope import Scope
from tfwm.ops.dreamer_losses import balanced_kl
from tfwm.ops.nests import by_rows, each, flatten_rows, unflatten_rows
from tfwm.ops.noise import Noise

_CORES = {"rssm": RSSM, "residual": ResidualRSSM}


class DreamerModel(WorldModel):
    """Its loss is a sum of named terms [B, T], from the KL and from each head, times scales."""

    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__()
        self.config, self.shapes, self.execution = config.world_model, shapes, scope.execution
        settings, self.acts_on_mode = config.world_model, config.rssm.act_on == "mode"
        width = shapes.vector + shapes.action
        kind = choose_dynamics(config, has_images=bool(shapes.image), width=width)
        core: Any = _CORES.get(kind) or import_callable(kind, "dynamics")
        layers = 0 if getattr(core, "predicts_vector", False) else settings.encoder_layers
        self.encoder = make_encoder(scope / "encoder", config, shapes, layers=layers)
        embed, home = self.encoder.size, scope / (kind if kind in _CORES else "dynamics")
        self.dynamics: Any = home.make(core, config, shapes, embed)
        self.feature_size = size = self.dynamics.feature_size
        self.burn_in_rows = self.dynamics.burn_in_rows
        self.predicts_vector = self.dynamics.predicts_vector
        self.knows_limits = self.dynamics.knows_limits
        self.latent_sizes = {"embed": embed, **self.dynamics.latent_sizes, "feat": size}
        if settings.stored_states:
            self.stored_sizes = {"state": flatten_rows(self.initial(1)).shape[1]}

        read = self.dynamics.outcome_size or size
        self.reward = RewardHead(scope / "reward", config, shapes, read, self.predicts_vector)
        self.continues = None
        if settings.continue_scale:
            self.continues = ContinueHead(scope / "continue", config, read)
        self.decoder: Decoder | None = None
        representation: Head | None = None
        if self.predicts_vector:
            self.decoder = Readout(self.dynamics, shapes.vector)
        elif settings.objective == "barlow":
            representation = BarlowTwins(scope / "projection", config, self)
        else:
            make: Any = StandardDecoder
            if settings.decoder != "auto":
                make = import_callable(settings.decoder, "decoder")
            self.decoder = decoder = (scope / "decoder").make(make, config, self)
            representation = Reconstruction(scope, config, decoder)
        built_in = {
            "observation": representation,
            "reward": self.reward,
            "continue": self.continues,
        }
        self.heads = {name: head for name, head in built_in.items() if head is not None}
        for reference in settings.heads:
            name = f"heads/{reference.rpartition(':')[2]}"
            if name in self.heads:
                raise UsageError(
                    f"world_model.heads has two called {name[6:]}. Rename or drop one."
                )
            self.heads[name] = (scope / name).make(import_callable(reference, "head"), config, self)

    def initial(self, rows: int | tf.Tensor) -> State:
        return self.dynamics.initial(rows)

    def observe(
        self, state: State, action: tf.Tensor, observation: Observation, noise: Noise
    ) -> State:
        return self.dynamics.observe(state, action, self.encoder(observation), noise)

    def estimate(
        self, state: State, action: tf.Tensor, observation: Observation, noise: Noise
    ) -> State:
        embed = self.encoder(observation)
        return self.dynamics.observe(state, action, embed, None if self.acts_on_mode else noise)

    def transition(self, state: State, action: tf.Tensor, noise: Noise) -> State:
        return self.dynamics.imagine(state, action, noise)

    def outcome(
        self, state: State, action: tf.Tensor, reached: State
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return self.outcome_at(self.features(state), action, self.features(reached))

    def outcome_at(
        self, left: tf.Tensor, action: tf.Tensor, reached: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        alive = tf.ones_like(reached[..., 0]) if self.continues is None else self.continues(reached)
        return self.reward(left, action, reached, alive), self.discount(reached) * alive

    def features(self, state: State) -> tf.Tensor:
        return self.dynamics.features(state)

    def starts(self, experience: Experience, steps: slice) -> State:
        return self.dynamics.starts(experience.states, steps)

    def decode_features(self, features: tf.Tensor) -> Observation:
        return {} if self.decoder is None else self.decoder(features)

    def novelty(self, state: State, action: tf.Tensor) -> tf.Tensor:
        return self.dynamics.novelty(state, action)

    def trust(self, state: State) -> tf.Tensor:
        return self.dynamics.trust(state)

    def expect(self, state: State, action: tf.Tensor, offset: tf.Tensor | None = None) -> State:
        return self.dynamics.expect(state, action, offset)

    def update_statistics(self, batch: Batch) -> None:
        if self.predicts_vector:
            vector, rows = batch.observation["vector"], batch.extras["data_rows"][0, 0]
            self.dynamics.update_statistics(batch.action, vector, self._breaks(batch), rows)

    def loss(self, batch: Batch, noise: Noise) -> tuple[tf.Tensor, Experience, Metrics]:
        batch, seen = self.filter(batch, noise)
        real = tf.cast(~batch.is_padding, tf.float32)
        kl, losses, metrics = self._dynamics_losses(seen, real)
        for name, head in self.heads.items():
            if not isinstance(terms := head.losses(batch, seen, noise.split(name)), Mapping):
                raise UsageError(f"{name} must return its losses as a dict, as in {{name: loss}}.")
            for term, loss in terms.items():
                if term in (*losses, "kl", "total") or loss.shape != real.shape:
                    raise UsageError(
                        f"Each loss of a head needs a new name and the shape {real.shape}, but "
                        f"{name} gives {term} of shape {loss.shape}. Taken: {', '.join(losses)}."
                    )
                losses[term] = tf.cast(loss, tf.float32)
        scales = self._scales(losses)
        total = real * tf.add_n([scale * losses[name] for name, scale in scales.items() if scale])

        metrics |= {f"{name}_loss": tf.reduce_mean(real * loss) for name, loss in losses.items()}
        losses |= {"kl": kl, "total": total}
        extras = {"state": self._states_before(batch, seen)} if self.stored_sizes else {}
        experience = Experience(batch, seen.states, seen.features, {**seen.latents}, losses, extras)
        return tf.reduce_mean(total), experience, metrics

    def filter(self, batch: Batch, noise: Noise) -> tuple[Batch, Trajectory]:
        """The rows after the context, and the states that their observations lead to."""
        embed, given = by_rows(self.encoder, batch.observation), {}
        if self.stored_sizes:
            given["start"] = unflatten_rows(batch.extras["state"][:, 0], self.initial(1))
        noise = noise.expand(batch.reward.shape[1])
        breaks = self._breaks(batch)
        seen = self.dynamics.observe_sequence(batch.action, embed, breaks, noise, **given)
        batch, embed = each(lambda x: x[:, self.burn_in_rows :], (batch, embed))
        return batch, seen._replace(latents={"embed": embed, **seen.latents, "feat": seen.features})

    def _breaks(self, batch: Batch) -> tf.Tensor:
        """A padding row repeats a reading, which a model of changes would take for a real one."""
        return batch.is_first | (batch.is_padding & self.predicts_vector)

    def _states_before(self, batch: Batch, seen: Trajectory) -> tf.Tensor:
        """[B, T, S]: for each row, the state that a window which begins there starts from."""
        flat = by_rows(flatten_rows, self.dynamics.starts(seen.states, slice(-1)))
        return tf.concat([batch.extras["state"][:, :1], flat], 1)

    def _scales(self, terms: Collection[str]) -> dict[str, float]:
        """A built-in term has a key of its own, such as `reward_scale`. Any other weighs 1."""
        scales = {name: getattr(self.config, f"{name}_scale", 1.0) for name in terms}
        others = [name for name in terms if not hasattr(self.config, f"{name}_scale")]
        for name, scale in self.config.scales.items():
            if name not in others:
                advice = (
                    f"Set world_model.{name}_scale." if name in terms else suggest(name, others)
                )
                raise UsageError(f"world_model.scales cannot weigh '{name}'. {advice}")
            scales[name] = coerce(f"world_model.scales.{name}", scale, Scale)
        # With auto, `weighted_vector` is trained in the vector's place, if that is not weighted.
        auto = float("weighted_vector" not in terms)
        return {name: auto if scale == "auto" else scale for name, scale in scales.items()}

    def _dynamics_losses(
        self, seen: Trajectory, real: tf.Tensor
    ) -> tuple[tf.Tensor, Losses, Metrics]:
        """How much each observation told the model [B, T], and the terms that train the core."""
        if seen.prior is None:
            return seen.losses["dynamics"], dict(seen.losses), {}
        kl, losses = self._kl_losses(seen, real)
        metrics = {"kl": tf.reduce_mean(kl)}
        for name, parameters in (("prior", seen.prior), ("posterior", seen.posterior)):
            entropy = self.dynamics.distribution(parameters).entropy()
            metrics[f"{name}_entropy"] = tf.reduce_mean(entropy)
        return kl, losses, metrics

    def _kl_losses(self, seen: Trajectory, real: tf.Tensor) -> tuple[tf.Tensor, Losses]:
        """Each step's KL [B, T], and its two balanced losses above the free nats."""
        free_nats = self.config.free_nats

        def floored(kl: tf.Tensor) -> tf.Tensor:
            if self.config.free_nats_per == "step":
                return tf.maximum(kl, free_nats)
            mean = self.execution.mean(tf.stop_gradient(tf.reduce_mean(real * kl)))
            return tf.where(mean > free_nats, kl, free_nats)

        dynamics, representation = balanced_kl(
            self.dynamics.distribution, seen.posterior, seen.prior
        )
        return dynamics, {"dynamics": floored(dynamics), "representation": floored(representation)}
