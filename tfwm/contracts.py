"""Where encoders, dynamics, world models, behaviours and learners meet.

Axes: B rows of a batch, T steps of a window, N any rows, H steps of a rollout, F features, A action
entries. Everything here is encoded: observations are normalised, and an action is its continuous
entries in [-1, 1] followed by one one-hot group per choice. Steps follow `tfwm.core.rows`.
"""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
import tensorflow as tf

from tfwm.core.rows import Array
from tfwm.core.spaces import Spaces
from tfwm.ops.noise import Noise

Metrics: TypeAlias = dict[str, tf.Tensor]
Losses: TypeAlias = dict[str, tf.Tensor]
"""Terms [B, T] by name, not yet weighted."""

State: TypeAlias = Any
"""A nest of tensors with the rows first. Only its maker looks inside."""

Observation: TypeAlias = dict[str, tf.Tensor]
"""Whichever exist of `vector` [..., D], `image` [..., S, S, C] and, int32, `task` [...].

When acting where `Shapes.masked`, also `action_mask` [B, K], as in `Batch.extras`.
"""

Mode = Literal["evaluate", "sample", "explore"]
"""The task policy at its best; the task policy with its randomness; whoever explores."""


class Units(Protocol):
    """Turns what the networks see back into the environment's own structure and units."""

    spaces: Spaces

    def decode_observation(self, observation: Observation) -> Any:
        """From what `WorldModel.decode` returns, with N rows in front."""

    def decode_action(self, action: tf.Tensor) -> Any:
        """From [N, A]. A choice becomes an int32, and disturbances are left out."""

    def action_gains(self) -> tf.Tensor:
        """[A, E]: from a change of an encoded action to that of the task's own E entries."""

    def reward_gain(self) -> tf.Tensor:
        """What one unit of the task's reward adds to an encoded one."""


@dataclasses.dataclass(frozen=True)
class Shapes:
    """The encoded spaces.

    Attributes:
        vector: D, or zero without a vector.
        image: (S, S, C), or None.
        continuous: How many action entries are continuous.
        choices: The size of each one-hot group.
        discounts: One per task: a number, or a variable that follows the episodes' length.
        task_actions: With several tasks, how many leading action entries each one uses.
        ending: The part of a terminal step's reward that makes up for centring the rewards.
        usual_last: The mean of the rest of a terminal step's reward, such as a crash's penalty.
        history: How many steps the vector and the image hold side by side, oldest first.
        cameras: The channels of each camera in one step's image, by the field's name.
        units: Decodes for the first task.
        rewarded: False if the data has no rewards, so that a batch holds zeros in their place.
        from_data: Whether the agent was made from recorded data, with no task.
        masked: Whether the environment may forbid some choices.
        penalized: Whether a batch's rewards have a penalty for costs taken off.
        disturbances: How many of the last continuous entries are measured, and not ours to set.
    """

    vector: int
    image: tuple[int, int, int] | None
    continuous: int
    choices: tuple[int, ...]
    discounts: tuple[float | tf.Variable, ...]
    task_actions: tuple[int, ...] = ()
    ending: float | tf.Variable = 0.0
    usual_last: float | tf.Variable = 0.0
    history: int = 1
    cameras: Mapping[str, int] = dataclasses.field(default_factory=dict)
    units: Units | None = None
    rewarded: bool = True
    from_data: bool = False
    masked: bool = False
    penalized: bool = False
    disturbances: int = 0

    _holds_nothing = True

    def of_one_step(self) -> "Shapes":
        image = self.image and (*self.image[:2], self.image[2] // self.history)
        return dataclasses.replace(self, vector=self.vector // self.history, image=image, history=1)

    @property
    def action(self) -> int:
        return self.continuous + sum(self.choices)

    @property
    def controls(self) -> int:
        """How many of the continuous entries are ours to set."""
        return self.continuous - self.disturbances

    @property
    def is_disturbance(self) -> np.ndarray:
        """bool [A]: the entries of an action that hold a disturbance."""
        return np.isin(range(self.action), range(self.controls, self.continuous))


class Window(NamedTuple):
    """The batch that a learner wants: `length` rows, with observations at `observed` or at all."""

    length: int
    observed: tuple[int, ...] | None = None


class Batch(NamedTuple):
    """Windows [B, T, ...] of consecutive rows. They may run across episodes.

    Attributes:
        extras: Further columns. Where `Shapes.masked`, `action_mask` [B, T, K] has a one for each
            value that a choice may take next, or all zeros if that is unknown. Where
            `Shapes.penalized`, `penalty` is what `cost_limit` has taken off the reward. Each name
            of `Learner.stored_sizes` has what an earlier update stored with the row, or zeros.
            `data_rows` is how many rows the windows were drawn from.
    """

    observation: Observation
    action: tf.Tensor
    reward: tf.Tensor
    is_first: tf.Tensor
    is_terminal: tf.Tensor
    is_padding: tf.Tensor
    extras: Mapping[str, tf.Tensor] = {}


class Views(NamedTuple):
    """One step's observations, as an `Encoder` sees them.

    Attributes:
        cameras: By the field's name, float32 [N, S, S, C]. Pixels are from 0 to 1. An image of
            floats, such as depth, has a mean of 0.5 and a std of 0.25.
        vector: [N, D], every other field, normalised. D is zero if there is none.
    """

    cameras: dict[str, tf.Tensor]
    vector: tf.Tensor


class Encoder(tf.Module, abc.ABC):
    """Made as `Encoder(scope, config, shapes)`. Its settings are `config.network.encoder_args`.

    Attributes:
        frozen: If true, it is never trained, and all of an agent's networks share one.
    """

    frozen = False

    @abc.abstractmethod
    def __call__(self, views: Views, *, training: bool) -> tf.Tensor:
        """[N, size]. N may be unknown while tracing."""


class Trajectory(NamedTuple):
    """Windows [B, T, ...] as filtered by a `Dynamics`.

    Attributes:
        states: Whatever its `starts` needs. By default, the state at every step.
        features: [B, T, F], given the observations.
        prior: [B, T, P], the parameters of `distribution` before each observation is seen.
        posterior: Likewise, after it.
        latents: Vectors that an explorer may predict, such as `stoch`, as in `latent_sizes`. A
            `Head` also finds the observations' embedding there, as `embed`.
        predicted: [B, T, F], the features to expect without each step's observation. With them,
            each entry of the vector is weighed by how well the model itself predicts it.
        losses: Terms [B, T] in place of the KL's, from dynamics whose `prior` is None.
    """

    states: State
    features: tf.Tensor
    prior: tf.Tensor
    posterior: tf.Tensor
    latents: Mapping[str, tf.Tensor] = {}
    predicted: tf.Tensor | None = None
    losses: Mapping[str, tf.Tensor] = {}


FINEST_ERROR = 1e-3  # Stds. Below it, a forecast gains nothing.


class HeldOutForecast(NamedTuple):
    """How a model's futures fared on N windows, over H steps."""

    error: Array  # [N, H, D], absolute, of the futures' mean, in stds. An image is one reading.
    variance: Array  # [N, H, D], of the futures
    crps: Array  # [N, H, D], their continuous ranked probability score
    counts: Array  # [N, H], whether the episode lasted that long
    reward_error: Array  # [N, H], given the observations
    is_move: Array  # [N, H]
    novelty: Array  # [N, H], of the real moves


class Dynamics(tf.Module, abc.ABC):
    """The core of a world model, made as `Dynamics(scope, config, shapes, embed_size)`.

    Its state is its own: everything else sees features. Its settings are
    `config.world_model.dynamics_args`.

    Attributes:
        predicts_vector: Whether it takes the vector as its embedding, and its features begin with
            it. Then there is no encoder or decoder, and a padding row counts as `is_first`.
        burn_in_rows: As `Learner.burn_in_rows`. A `Trajectory` leaves those rows out.
        knows_limits: Whether it has `novelty` and `expect`, as a `WorldModel` does.
        outcome_size: If set, rewards and endings are predicted from that many leading features.
        horizon: If set, held-out forecasts go that many steps ahead, and not `batch_length`.
    """

    feature_size: int
    latent_sizes: Mapping[str, int] = {}
    outcome_size: int | None = None
    horizon: int | None = None
    predicts_vector = knows_limits = False
    burn_in_rows = 0

    @abc.abstractmethod
    def initial(self, rows: int | tf.Tensor) -> State:
        """Zeros: the state before an episode."""

    @abc.abstractmethod
    def observe(
        self, state: State, action: tf.Tensor, embed: tf.Tensor, noise: Noise | None
    ) -> State:
        """One step of the posterior, for rows [N]. With no `noise`, its likeliest result."""

    @abc.abstractmethod
    def imagine(self, state: State, action: tf.Tensor, noise: Noise) -> State:
        """One step of the prior."""

    @abc.abstractmethod
    def features(self, state: State) -> tf.Tensor:
        """[N, feature_size], in float32."""

    def distribution(self, parameters: tf.Tensor) -> Any:
        """The TFP distribution of the stochastic latent, with one event for each [..., P]."""
        raise NotImplementedError

    @abc.abstractmethod
    def observe_sequence(
        self, action: tf.Tensor, embed: tf.Tensor, is_first: tf.Tensor, noise: Noise
    ) -> Trajectory:
        """Filters windows [B, T, ...], forgetting at `is_first`. `noise` has keys [B, T].

        With `world_model.stored_states` it must also take `start=`, the state before each window.
        """

    def starts(self, states: State, steps: slice) -> State:
        """The states [B, S, ...] at some `steps` of a `Trajectory`, to imagine from."""
        return tf.nest.map_structure(lambda x: x[:, steps], states)

    def update_statistics(
        self, action: tf.Tensor, embed: tf.Tensor, is_first: tf.Tensor, rows: tf.Tensor
    ) -> None:
        """If it `predicts_vector`, learns without gradients from windows of data of `rows` rows."""

    def calibrate(self, forecast: Callable[[], HeldOutForecast]) -> None:
        """Runs once training on a dataset has stopped by itself, to fit its spread."""

    def unscale(self, leading: tf.Tensor) -> tf.Tensor:
        """If it `predicts_vector`, the vector [..., D] that features with this beginning show."""
        return leading

    def trust(self, state: State) -> tf.Tensor:
        """As `WorldModel.trust`."""
        return tf.ones(1)

    def suited_to_muon(self) -> bool | Sequence[tf.Module]:
        """What `world_model.muon: auto` comes to: the whole model, or only some modules."""
        return True

    def weight_decay(self) -> tf.Tensor | float:
        """Its kernels shrink by this times the learning rate in each update."""
        return 0.0


class Head(tf.Module, abc.ABC):
    """Adds losses to the world model, which trains it. Made as `Head(scope, config, model)`.

    Its settings are `config.world_model.head_args`, and `world_model.scales` weighs its losses.
    """

    @abc.abstractmethod
    def losses(self, batch: Batch, seen: Trajectory, noise: Noise) -> Losses:
        """A dict of terms [B, T], given the `Trajectory` that the model has `seen`.

        Padding rows are left out for you. `noise` has keys [B].
        """


class Decoder(tf.Module, abc.ABC):
    """Made as `Decoder(scope, config, model)`. Its settings are `world_model.decoder_args`."""

    @abc.abstractmethod
    def __call__(self, features: tf.Tensor) -> Observation:
        """[N, F] to whichever `model.shapes` has of `vector` [N, D] and `image` [N, S, S, C].

        Both are float32, and pixels are from -0.5 to 0.5. N may be unknown while tracing.
        """

    def vector(self, features: tf.Tensor) -> tf.Tensor:
        """The vector alone, where that is cheaper."""
        return self(features)["vector"]


class Experience(NamedTuple):
    """A batch with a world model's outputs at every step, [B, T, ...].

    Attributes:
        states: The model's state at each row, given the observations. See `WorldModel.starts`.
        features: What its heads were trained on.
        latents: Named vectors to predict: `embed`, `stoch`, `deter`, `feat`.
        losses: Each step's unweighted losses by name, and their weighted sum as `total`.
        extras: What the model stores with each row; see `Learner.stored_sizes`.
    """

    batch: Batch
    states: State
    features: tf.Tensor
    latents: dict[str, tf.Tensor]
    losses: Losses
    extras: Mapping[str, tf.Tensor] = {}


class Feedback(NamedTuple):
    """The result of a behaviour's update.

    Attributes:
        feature_gradient: For a loss that should train the model too, its gradient with respect to
            `Experience.features`.
    """

    metrics: Metrics
    feature_gradient: tf.Tensor | None = None


class WorldModel(tf.Module, abc.ABC):
    """Filters observations into a state, and imagines how actions change it.

    Attributes:
        stored_sizes: As `Learner.stored_sizes`.
        burn_in_rows: As `Learner.burn_in_rows`.
        predicts_vector: Whether its features begin with the standardised vector.
        knows_limits: Whether it has `novelty` and `expect`.
        branches: Whether it has no noise, and its `branch` is quicker than `step`.
    """

    shapes: Shapes
    feature_size: int
    latent_sizes: dict[str, int]
    stored_sizes: Mapping[str, int] = {}
    branches = predicts_vector = knows_limits = False
    burn_in_rows = 0

    @abc.abstractmethod
    def initial(self, rows: int | tf.Tensor) -> State:
        """Zeros: the state before an episode."""

    @abc.abstractmethod
    def observe(
        self, state: State, action: tf.Tensor, observation: Observation, noise: Noise
    ) -> State:
        """Filters one real step. At an episode's start, `state` and `action` are zeros."""

    @abc.abstractmethod
    def transition(self, state: State, action: tf.Tensor, noise: Noise) -> State:
        """Imagines the state that `action` [N, A] leads to."""

    @abc.abstractmethod
    def outcome(
        self, state: State, action: tf.Tensor, reached: State
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The reward of a move, and its discount: gamma times the chance that the task goes on."""

    @abc.abstractmethod
    def features(self, state: State) -> tf.Tensor:
        """[..., F]."""

    @abc.abstractmethod
    def loss(self, batch: Batch, noise: Noise) -> tuple[tf.Tensor, Experience, Metrics]:
        """The scalar to minimise. `noise` has one key per window [B]."""

    def step(
        self, state: State, action: tf.Tensor, noise: Noise
    ) -> tuple[State, tf.Tensor, tf.Tensor]:
        """Imagines one step: the next state, the reward [N] and the discount [N]."""
        reached = self.transition(state, action, noise)
        return reached, *self.outcome(state, action, reached)

    def novelty(self, state: State, action: tf.Tensor) -> tf.Tensor:
        """[N]: how far a move lies from the training data. Above 1, it is outside."""
        raise NotImplementedError

    def trust(self, state: State) -> tf.Tensor:
        """Broadcasts to [N]. It is one in a real state, and falls as imagined errors add up."""
        return tf.ones(1)

    def expect(self, state: State, action: tf.Tensor, offset: tf.Tensor | None = None) -> State:
        """`transition` without noise or ignorance. `offset` [N, D] is added to its vector."""
        raise NotImplementedError

    def branch(
        self, state: State, actions: tf.Tensor, count: int
    ) -> tuple[State, tf.Tensor, tf.Tensor]:
        """`step` with `count` neighbouring `actions` [N * count, A] for each state [N]."""
        raise NotImplementedError

    def estimate(
        self, state: State, action: tf.Tensor, observation: Observation, noise: Noise
    ) -> State:
        """The state to act on: `observe`, or its likeliest result."""
        return self.observe(state, action, observation, noise)

    def starts(self, experience: Experience, steps: slice) -> State:
        """The states [B, S, ...] at some `steps` of each window, to imagine from."""
        return tf.nest.map_structure(lambda x: x[:, steps], experience.states)

    def outcome_at(
        self, left: tf.Tensor, action: tf.Tensor, reached: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """`outcome` from the features of both states, so that a rollout need keep no state."""
        raise NotImplementedError

    def decode(self, state: State) -> Observation:
        """The expected observation; empty for a model without a decoder."""
        return self.decode_features(self.features(state))

    def decode_features(self, features: tf.Tensor) -> Observation:
        """`decode` from features [N, F], such as those of a rollout."""
        return {}

    def discount(self, state: State) -> tf.Tensor:
        """Broadcasts to [N]: the gamma of each row's task."""
        return tf.convert_to_tensor(self.shapes.discounts[0], tf.float32)

    def action_mask(self, state: State) -> tf.Tensor:
        """Broadcasts to [N, A]: zero for entries that a row's task lacks or its state forbids."""
        return tf.ones([1, self.shapes.action])

    def update_statistics(self, batch: Batch) -> None:
        """Runs before `loss` in each update, for what is learned without gradients."""

    def constrain(self) -> None:
        """Runs after each optimiser step."""


class Anchor(NamedTuple):
    """The action that a plan's first move starts from. An episode may begin without one."""

    action: tf.Tensor  # [B, A]
    is_known: tf.Tensor  # [B], one or zero
    is_first: tf.Tensor  # [B], bool


class Planning(NamedTuple):
    """What a planner wants to be told at each decision, beyond the state.

    Attributes:
        horizon: H, or zero for all but a planner. Its `context=` is [B, H, C], and with
            disturbances it takes `forecast=`: actions [B, H, A] whose other entries mean nothing.
        previews: Whether an export's context has a row for each step.
        anchored: Whether it takes `anchor=`, an `Anchor`.
        limited: Whether an action may lie beyond [-1, 1], on its way back from such an anchor.
        on_mean: Whether it plans with `WorldModel.expect`. The plant is then taken to be at rest
            when an episode begins, so its anchor is always known.
        offset_rate: If not zero, it takes `offset=` [B, D], which follows the model's errors at
            this rate. See `WorldModel.expect`.
    """

    horizon: int = 0
    previews: bool = False
    anchored: bool = False
    limited: bool = False
    on_mean: bool = False
    offset_rate: float = 0.0


class Behavior(tf.Module, abc.ABC):
    """Chooses actions from a world model's state. Made as `Behavior(scope, config, model)`.

    Attributes:
        default_context: If not None, `act` also takes `context=` [B, C], which is this by default.
        takes_previous: Whether `act` also takes `previous=` [B, A], the last executed action.
        planning_needs: What else the built-in planner's `act` takes. Leave it as it is.
    """

    default_context: tuple[float, ...] | None = None
    takes_previous = False
    planning_needs = Planning()
    trains_model = True  # False promises that `update` returns no `feature_gradient`.

    def initial(self, rows: int | tf.Tensor) -> State:
        """Zeros in the shape of whatever it carries from step to step."""
        return ()

    @abc.abstractmethod
    def act(
        self, state: State, carry: State, noise: Noise, *, sample: bool
    ) -> tuple[tf.Tensor, State]:
        """An action [N, A] and the next carry. Without `sample`, its best action."""

    def update(self, experience: Experience, noise: Noise) -> Feedback:
        """Learns from detached `experience`. `noise` has one key per window [B]."""
        return Feedback({})


class Guide(Behavior):
    """A behaviour that can steer a planner. It carries nothing from step to step."""

    @abc.abstractmethod
    def value(self, state: State, noise: Noise) -> tf.Tensor:
        """[N], the return to expect from `state` on."""


class Controller(NamedTuple):
    """A learner's way of acting, in encoded terms.

    Attributes:
        initial: `rows -> carry`, all zeros. The carry is zeroed again at each episode's start.
        act: `(carry, observation, previous_action, noise) -> (action, carry)`.
        latency: How many steps old it takes an observation to be. Evaluation delays them so.
        context: If not None, `act` also takes `context=` [B, C], which is this by default.
        coasts: Whether `act` also takes `blind=` [B], the rows whose observation it must ignore.
        novelty: If not None, `(carry, action) -> [B]` of what `act` returned; see `WorldModel`.
        planning: What else `act` takes if it is the built-in planner's.
    """

    initial: Callable[[Any], State]
    act: Callable[..., tuple[tf.Tensor, State]]
    latency: int = 0
    context: tuple[float, ...] | None = None
    coasts: bool = False
    novelty: Callable[[State, tf.Tensor], tf.Tensor] | None = None
    planning: Planning = Planning()


class Update(NamedTuple):
    """What `Learner.update` returns if it has more than metrics, for the rows that it was given.

    Attributes:
        priority: How much is left to learn, for a `Selector` that needs it: [B, T] for every row,
            or [B] for the first row of each window.
        extras: [B, T, size] for names of `Learner.stored_sizes`.
    """

    metrics: Metrics
    priority: tf.Tensor | None = None
    extras: Mapping[str, tf.Tensor] = {}


class SmallUpdates(NamedTuple):
    """A `number` of calls of `small_update` after each `update`, each on a batch of its own."""

    number: int
    batch_size: int
    window: Window


class Learner(tf.Module, abc.ABC):
    """Anything that the training loop can train, made as `Learner(scope, config, shapes)`.

    Its class may state the facts that `tfwm.register_method` takes, such as `needs_rewards`.

    Attributes:
        window: The rows of each example. By default one observation and the action taken there.
        burn_in_rows: How many of the window's first rows only warm up a memory. An `Update` is
            about the others.
        stored_sizes: Of each vector that it keeps with a row, such as a recurrent state, by
            name. `Update.extras` writes them, and they come back in `Batch.extras`.
        small_updates: A `SmallUpdates`, if a cheap part should learn more often than the rest.
    """

    window = Window(2, observed=(0,))
    burn_in_rows = 0
    stored_sizes: Mapping[str, int] = {}
    small_updates: SmallUpdates | None = None
    penalty_head: Any = None  # Predicts a move's `Batch.extras["penalty"]`, for `imagine`.
    concurrent_update: Any = None  # `update` as programs that may run side by side.

    @abc.abstractmethod
    def update(self, batch: Batch, noise: Noise) -> Metrics | Update:
        """One training step. `noise` has one key per window [B]."""

    def small_update(self, batch: Batch, noise: Noise) -> Metrics | Update:
        """Likewise, if it has `small_updates`. Only the last of each round is logged."""
        raise NotImplementedError

    @abc.abstractmethod
    def error(self, batch: Batch, noise: Noise) -> tf.Tensor:
        """A scalar that shows over-fitting when held-out data scores worse. It changes nothing."""

    @abc.abstractmethod
    def controller(self, mode: Mode) -> Controller:
        """How it acts."""
