"""Every config key and its type. Defaults and meanings are in `configs.yaml`."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from tfwm.config.values import (
    Arguments,
    Auto,
    Count,
    Depth,
    Episodes,
    Fraction,
    Layers,
    Length,
    Names,
    Natural,
    Numbers,
    Positive,
    Range,
    Samples,
    Scale,
    Width,
)
from tfwm.core.errors import UsageError

Several = Annotated[int, Range("2 or more, and at most 10,000", 2, 1e4)]
Steps = Annotated[int, Range("from 0 to 10,000", 0, 1e4)]
Signed = Annotated[float, Range("a number", -math.inf)]
Beta = Annotated[float, Range("from 0 to 0.999999", 0, 0.999999)]
Activation = Literal["silu", "elu", "relu", "mish"]
Norm = Literal["none", "layer", "rms"]
Init = Literal["glorot", "lecun", "small"]
ActionDistribution = Literal["truncated_normal", "normal", "tanh_normal", "clipped_normal"]
ScalarHead = Literal["normal", "symlog", "twohot", "raw_twohot", "mean_twohot", "mean"]
Precision = Literal["auto", "float32", "mixed_bfloat16", "mixed_float16"]


@dataclass(frozen=True)
class AutoDiscountConfig:
    lookahead: Positive


@dataclass(frozen=True)
class ObservationConfig:
    inputs: Literal["auto", "vector", "image", "both"]
    exclude: Names
    layouts: Arguments
    image_size: Annotated[int, Range("from 16 to 1024", 16, 1024)]
    normalize: Literal["standard", "symlog", "none"]


@dataclass(frozen=True)
class NetworkConfig:
    units: Width
    activation: Activation
    norm: Norm
    init: Init
    cnn: Literal["strided", "unpadded", "pooled"]
    cnn_depth: Width
    encoder: str
    encoder_args: Arguments
    freeze_encoder: bool
    share_encoder: bool


@dataclass(frozen=True)
class OptimizerConfig:
    kind: Literal["adam", "laprop"]
    epsilon: Positive
    clip: Scale
    adaptive_clip: Scale
    shrink: Fraction
    warmup: Annotated[int, Range("from 0 to 1e9", 0, 1e9)]
    beta1: Beta
    beta2: Beta


@dataclass(frozen=True)
class RSSMConfig:
    cell: Literal["gru", "norm_gru", "block_gru"]
    deter: Width
    hidden: Width
    stoch: Width
    classes: Annotated[int, Range("from 0 to 100,000", 0, 1e5)]
    unimix: Fraction
    prior_layers: Depth
    act_on: Literal["mode", "sample"]
    boost_action: bool
    memory: Width
    context: Steps
    rollout: Auto | Length
    members: Depth
    modes: Depth

    def __post_init__(self) -> None:
        if self.cell == "block_gru" and self.deter % 8:
            raise UsageError(f"rssm.deter is {self.deter}; block_gru needs a multiple of 8.")


@dataclass(frozen=True)
class WorldModelConfig:
    dynamics: str
    dynamics_args: Arguments
    stored_states: bool
    objective: Literal["reconstruction", "barlow"]
    decoder: str
    decoder_args: Arguments
    heads: Names
    head_args: Arguments
    scales: Arguments
    encoder_layers: Depth
    decoder_layers: Layers
    reward_layers: Layers
    continue_layers: Layers
    reward_head: ScalarHead
    image_scale: Scale
    vector_scale: Auto | Scale
    reward_from: Literal["move", "state"]
    reward_gradient: Literal["explained", "full"]
    barlow_scale: Scale
    reward_scale: Scale
    continue_scale: Scale
    dynamics_scale: Scale
    representation_scale: Scale
    rollout_scale: Scale
    free_nats: Scale
    free_nats_per: Literal["step", "batch"]
    muon: Auto | bool
    lr: Scale

    def __post_init__(self) -> None:
        if self.objective == "barlow" and self.decoder != "auto":
            raise UsageError(
                "world_model.decoder is set, but the objective barlow has no decoder. Drop it, or "
                "set world_model.objective to reconstruction."
            )


@dataclass(frozen=True)
class ActorCriticConfig:
    critic: Literal["auto", "v", "q"]
    horizon: Length
    starts: Episodes
    lead: Steps
    return_lambda: Fraction
    gradient: Literal["auto", "dynamics", "reinforce"]
    distribution: Literal["auto", ActionDistribution]
    min_std: Annotated[float, Range("from 1e-6 to 1", 1e-6, 1)]
    saturation_scale: Scale
    unimix: Fraction
    entropy: Scale
    discrete_entropy: Scale
    normalize_returns: bool
    returns_from: Literal["start", "every_step"]
    commit: bool
    actor_layers: Layers
    critic_layers: Layers
    critic_head: ScalarHead
    slow_critic: Literal["none", "target", "regularizer"]
    slow_rate: Fraction
    slow_every: Annotated[int, Range("from 1 to 1e9", 1, 1e9)]
    replay_value_scale: Scale
    actor_lr: Scale
    critic_lr: Scale


@dataclass(frozen=True)
class IntrinsicConfig:
    """What Plan2Explore and ModelLoss have in common."""

    layers: Layers
    lr: Scale
    intrinsic_scale: Scale
    extrinsic_scale: Scale
    random_share: Fraction
    center: bool
    momentum: Fraction


@dataclass(frozen=True)
class Plan2ExploreConfig(IntrinsicConfig):
    members: Several
    target: Literal["stoch", "deter", "embed", "feat"]
    offset: Steps
    use_action: bool
    log: bool


@dataclass(frozen=True)
class ModelLossConfig(IntrinsicConfig):
    target: Literal["kl", "image", "vector", "reward", "continue"]


@dataclass(frozen=True)
class MPPIConfig:
    objective: str
    constraint: str
    context: Numbers
    preview: bool
    move_cost: tuple[Scale, ...]
    max_move: tuple[Literal["none"] | Positive, ...]
    guide: str
    horizon: Length
    iterations: Length
    samples: Samples
    guided: Natural
    elites: Samples
    particles: Length
    temperature: Scale
    normalize_scores: bool
    start_from_guide: bool
    min_std: Scale
    max_std: Positive
    correlation: Fraction
    caution: Scale
    offset_rate: Fraction
    gauss_newton: bool

    def __post_init__(self) -> None:
        for key in ("elites", "guided"):
            if getattr(self, key) > self.samples:
                raise UsageError(
                    f"mppi.{key} is {getattr(self, key)}, more than mppi.samples "
                    f"({self.samples}). Lower the first or raise the second."
                )
        if self.min_std > self.max_std:
            raise UsageError(
                f"mppi.min_std is {self.min_std}; keep it within mppi.max_std ({self.max_std})."
            )


@dataclass(frozen=True)
class TDMPC2Config:
    encoder_units: Width
    encoder_layers: Annotated[int, Range("from 2 to 100", 2, 100)]
    units: Width
    latent: Width
    critics: Several
    task_units: Width
    frames: Depth
    dropout: Fraction
    rho: Fraction
    consistency_scale: Scale
    reward_scale: Scale
    value_scale: Scale
    termination_scale: Scale
    entropy: Scale
    target_rate: Fraction
    lr: Scale
    encoder_lr: Scale

    def __post_init__(self) -> None:
        if self.latent % 8:
            raise UsageError(f"tdmpc2.latent is {self.latent}; SimNorm needs a multiple of 8.")


@dataclass(frozen=True)
class OfflineConfig:
    history: Depth
    chunk: Annotated[int, Range("from 1 to 1,000", 1, 1e3)]
    execute: Length
    latency: Steps
    relative: bool
    observation_noise: Scale
    reward_shift: Signed
    lr_decay: bool

    def __post_init__(self) -> None:
        if self.execute > self.chunk:
            raise UsageError(
                f"offline.execute is {self.execute}, more than the {self.chunk} actions that "
                "offline.chunk predicts. Lower the first or raise the second."
            )
        if self.latency + self.execute > self.chunk:
            raise UsageError(
                f"A chunk must hold the {self.latency} actions of offline.latency and then the "
                f"{self.execute} of offline.execute. Raise offline.chunk from {self.chunk} to "
                f"{self.latency + self.execute} or more."
            )


@dataclass(frozen=True)
class DiffusionConfig:
    levels: Length
    schedule: Literal["cosine", "vp"]
    predict: Literal["noise", "action"]
    sampler: Literal["ddpm", "ddim"]
    ddim_steps: Length
    units: Width
    blocks: Depth
    expansion: Depth
    dropout: Fraction
    average: Fraction
    lr: Scale

    def __post_init__(self) -> None:
        if self.sampler == "ddim" and self.ddim_steps > self.levels:
            raise UsageError(
                f"diffusion.ddim_steps is {self.ddim_steps}; choose 1 to diffusion.levels "
                f"({self.levels})."
            )


@dataclass(frozen=True)
class FlowConfig:
    predict: Literal["velocity", "action"]
    steps: Length
    units: Width
    blocks: Depth
    expansion: Depth
    dropout: Fraction
    average: Fraction
    lr: Scale


@dataclass(frozen=True)
class QChunkingConfig:
    samples: Samples
    target_samples: Samples
    units: Width
    layers: Depth
    target_rate: Fraction
    lr: Scale


@dataclass(frozen=True)
class IDQLConfig:
    loss: Literal["expectile", "quantile", "exponential"]
    expectile: Fraction
    sharpness: Positive
    resample_weight: Auto | Scale
    samples: Samples
    explore: Literal["argmax", "resample"]
    units: Width
    layers: Depth
    target_rate: Fraction
    lr: Scale

    def __post_init__(self) -> None:
        weight, most = self.resample_weight, math.inf if self.loss == "exponential" else 1
        if weight != "auto" and not 0 < weight < most:
            raise UsageError(
                f"idql.resample_weight is {weight}; with the {self.loss} loss it must be above 0"
                + (" and below 1." if most == 1 else ".")
            )


@dataclass(frozen=True)
class ProposalConfig:
    components: Length
    units: Width
    blocks: Depth
    lr: Scale


@dataclass(frozen=True)
class IBCConfig:
    optimizer: Literal["ranking", "auto", "derivative_free", "autoregressive", "langevin"]
    units: Width
    blocks: Depth
    spectral_norm: bool
    counter_examples: Auto | Samples
    samples: Auto | Samples
    rounds: Length
    langevin_steps: Several
    langevin_rate: Positive
    langevin_noise: Scale
    langevin_clip: Positive
    acting_noise: Auto | Scale
    polish_rate: Scale
    polish_noise: Scale
    gradient_penalty: Scale
    average: Fraction
    lr: Scale


@dataclass(frozen=True)
class Config:
    task: Names
    task_args: Arguments
    logdir: str
    seed: Annotated[int, Range("from 0 to 4294967295", 0, 2**32 - 1)]
    envs: Annotated[int, Range("from 1 to 1,024", 1, 1024)]
    action_repeat: Length
    time_limit: Natural
    steps: Natural
    prefill: Auto | Natural
    pretrain: Auto | Natural
    train_every: Annotated[float, Range("0.0001 or more", 1e-4)]
    train_at: Literal["step", "episode_end"]
    control_hz: Scale
    overlap: Auto | bool
    replay_capacity: Count
    selector: str
    selector_args: Arguments
    batch_size: Samples
    batch_length: Several
    discount: Auto | Fraction
    normalize_reward: Literal["standard", "scale", "tanh", "none"]
    cost_limit: Literal["none"] | Scale
    smoothness: Scale
    hindsight: Fraction
    action_masks: bool
    method: str
    method_args: Arguments
    behavior: str
    behavior_args: Arguments
    expl_behavior: str
    expl_until: Natural
    expl_noise: Scale
    expl_hold: Length
    dataset: Names
    dataset_args: Arguments
    updates: Auto | Natural
    holdout: Annotated[float, Range("from 0 to 0.5", 0, 0.5)]
    online: bool
    dataset_share: Fraction
    init_from: str
    reward: str
    eval_every: Count
    eval_eps: Episodes
    save_every: Scale
    video: bool
    callbacks: Names
    callback_args: Arguments
    precision: Precision
    jit: Auto | bool
    strategy: Literal["auto", "single", "mirrored", "multi_worker"]
    auto_discount: AutoDiscountConfig
    observation: ObservationConfig
    network: NetworkConfig
    optimizer: OptimizerConfig
    rssm: RSSMConfig
    world_model: WorldModelConfig
    actor_critic: ActorCriticConfig
    plan2explore: Plan2ExploreConfig
    model_loss: ModelLossConfig
    mppi: MPPIConfig
    tdmpc2: TDMPC2Config
    offline: OfflineConfig
    diffusion: DiffusionConfig
    flow: FlowConfig
    idql: IDQLConfig
    q_chunking: QChunkingConfig
    ibc: IBCConfig
    proposal: ProposalConfig

    @property
    def most_updates(self) -> int:
        """On a dataset. With `updates` auto, a world model may stop sooner."""
        return 20_000 if self.updates == "auto" else self.updates
