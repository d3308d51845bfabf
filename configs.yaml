# Every default and every preset. `tfwm configs NAME...` shows what a combination resolves to.
#
# A section called `a+b` applies when both are chosen, right after the later one. Some names are
# chosen for you: `pixels` when the observation has an image, and `recipe` when no method is named.
# `defaults` is neutral: whatever belongs to our own recipe is under `recipe`.
# `constraint` and `objective` follow the `mppi` keys of those names, and yield to all others.

defaults:
  task: []                  # dmc_walker_walk, gym_Pendulum-v1, atari_pong, crafter_reward, path.py:Name
  task_args: {}             # keyword arguments for the environment's constructor
  logdir: ""                # the run directory; by default logdir/TASK-PRESETS-SEED
  seed: 0                   # of weights, sampling and environments
  envs: 1                   # copies of each task; several run in worker processes
  action_repeat: 1          # frames per decision
  time_limit: 0             # frames in an episode; 0 keeps the environment's own
  steps: 100000             # simulator frames in all, action repeat included
  prefill: 1000             # random frames before learning; auto grows with the action, or in TD-MPC2 is five episodes
  pretrain: 200             # updates right after the prefill; auto is one per prefill decision
  train_every: 3            # decisions per update; 0.5 is two updates per decision
  train_at: step            # or episode_end: updates wait until the episode is over
  control_hz: 0             # decisions a second of wall time, with learning in the background; 0 is lock-step
  overlap: auto             # collect during updates, with the weights from before them; auto does with several envs
  replay_capacity: 1000000  # rows, one per decision
  selector: uniform         # which rows an update learns from: uniform, recent, prioritized, path.py:Name
  selector_args: {}         # its settings, such as half_life, exponent and uniform_share
  batch_size: 16            # windows per update
  batch_length: 32          # rows in a window
  discount: auto            # auto follows the episodes' length, within 0.95 and 0.995
  normalize_reward: none    # standard centres and scales; scale only scales; tanh; none
  cost_limit: none          # the most info["cost"] that an episode may add up to, on average
  smoothness: 0             # weight of a penalty on the squared change of continuous actions
  hindsight: 0.5            # share of episodes that get a goal they achieved, in a goal environment
  action_masks: true        # honour an action_mask in the observation or in info

  method: rssm              # set by the method presets; or path.py:Name of your own learner
  method_args: {}           # its settings
  behavior: actor_critic    # the task behaviour: actor_critic, mppi, random
  behavior_args: {}         # settings for a behaviour of your own
  expl_behavior: greedy     # who collects: greedy (the task behaviour), plan2explore, model_loss, random
  expl_until: 0             # the frame at which the task behaviour takes over; 0 is never
  expl_noise: 0             # std added to collected actions, and the chance of a random choice
  expl_hold: 1              # the most decisions for which collection keeps the same noise

  dataset: []               # recorded data or another run; nothing is collected unless online
  dataset_args: {}          # as for load_dataset: a log's observation, action, disturbance, reward, time, period...
  updates: 20000            # on the dataset; auto stops a world model once its held-out forecasts no longer improve
  holdout: 0.05             # share of its episodes, or the end of a log, that is held out if there is no task or updates is auto
  online: false             # after those updates, collect and fine-tune for `steps` frames
  dataset_share: 0.5        # of each batch while fine-tuning; the rest comes from the replay
  init_from: ""             # a run or saved agent whose weights to start from
  reward: ""                # path.py:name of a function (observation, action) -> float

  eval_every: 5000          # frames, or updates when offline
  eval_eps: 10              # 0 turns evaluation off
  save_every: 300           # seconds between checkpoints
  video: true               # policy and open-loop videos, for agents that see images
  callbacks: []             # path.py:Name of Keras callbacks, such as loggers
  callback_args: {}         # each gets those that its constructor takes

  precision: auto           # float32, mixed_bfloat16, mixed_float16
  jit: auto                 # XLA: auto leaves convolutions out of it on a CPU
  strategy: auto            # auto and single take one device, mirrored every GPU; multi_worker

  auto_discount:
    lookahead: 20           # 1 / (1 - discount) is this or a fifth of an episode, at most a whole one

  observation:
    inputs: auto            # vector, image or both; an image is rendered if the task has none
    exclude: []             # fields to leave out, such as arm/joints
    layouts: {}             # field: vector, channels_first or channels_last, where the guess is wrong
    image_size: 64          # images are resized to this square
    normalize: standard     # vectors: standard (running mean and std), symlog, none

  network:
    units: 128              # width of encoders, decoders, heads, actors and critics
    activation: silu        # of hidden layers
    norm: layer             # layer, rms or none, before each activation
    init: glorot            # how kernels start
    cnn: strided            # unpadded is DreamerV1's and V2's, pooled is DreamerV3's
    cnn_depth: 16           # channels of the first convolution
    encoder: auto           # the method's own, or path.py:Name
    encoder_args: {}        # settings for an encoder of your own
    freeze_encoder: false   # it is never trained, and all networks use the same one
    share_encoder: false    # all networks use the one that the first of them trains

  optimizer:
    kind: adam              # adam or laprop
    epsilon: 1e-6           # added to the gradient's running size
    clip: 100               # global gradient norm; 0 is off
    adaptive_clip: 0        # each tensor's gradient norm, as a share of its own norm; 0 is off
    shrink: 0               # weights are multiplied by 1 - shrink at each step
    warmup: 0               # updates over which the learning rate rises
    beta1: 0.9              # decay of the gradient's running mean
    beta2: 0.999            # and of its running square

  rssm:
    cell: norm_gru          # gru, norm_gru, block_gru
    deter: 128              # size of the recurrent state
    hidden: 128             # width of the layers around it
    stoch: 16               # random variables in the latent
    classes: 0              # of each categorical variable; 0 makes the latent Gaussian
    unimix: 0.01            # share of uniform mixed into each categorical
    prior_layers: 1         # hidden layers that predict the latent
    act_on: sample          # of the posterior; or its mode, which keeps a controller calm
    boost_action: false     # scale a short action up, to weigh as much as the latent beside it
    # The residual RSSM reads `hidden` and the keys from here on.
    memory: 32              # size of its recurrent state
    context: 96             # rows before each window that warm the memory up
    rollout: auto           # steps for which it is trained on its own predictions; auto is 8 in a task, else 64
    members: 5              # of its ensemble
    modes: 3                # normals in the mixture that its noise comes from

  world_model:
    dynamics: rssm          # or residual, which predicts vectors directly, and which auto takes where it can; path.py:Name
    dynamics_args: {}       # settings for dynamics of your own
    stored_states: false    # windows start from the state that an earlier update left with their row
    objective: reconstruction  # barlow needs no decoder
    decoder: auto           # or path.py:Name
    decoder_args: {}        # settings for a decoder of your own
    heads: []               # path.py:Name of heads of your own, each of which adds losses
    head_args: {}           # their settings
    scales: {}              # name: weight, for their losses; 1 by default
    encoder_layers: 2
    decoder_layers: 2
    reward_layers: 1
    continue_layers: 1
    reward_head: normal     # the reward's distribution
    image_scale: 2          # the scales weigh squared errors summed over an observation
    vector_scale: auto      # a number weighs all entries alike, and auto each as finely as it can be predicted
    barlow_scale: 0.05      # weight of the correlations between different entries
    reward_scale: 1
    reward_from: state      # the state reached; or move: the action and the states on both sides of it
    reward_gradient: full   # or explained: rewards shape the state only as far as they are predictable
    continue_scale: 1       # 0 removes the head: episodes never end in imagination
    dynamics_scale: 1       # KL, training the prior
    representation_scale: 0.5  # KL, training the posterior
    rollout_scale: 1        # the residual RSSM's multi-step error
    free_nats: 1            # KL below this is not penalised
    free_nats_per: step     # or batch: the floor applies after averaging
    muon: false             # orthogonalise the steps of its matrices: dearer, but fewer are needed. auto takes those that do not over-fit
    lr: 2e-3

  actor_critic:
    critic: v               # of states; q values actions, and learns real returns too; auto is q with the residual RSSM
    horizon: 16             # of imagination
    starts: 0               # states of a batch that imagination starts from; 0 is all
    lead: 0                 # moves that half of them first make, so that later states are met too
    return_lambda: 0.95     # 0 trusts the critic, 1 the imagined rewards
    gradient: auto          # dynamics for continuous actions, else reinforce
    returns_from: every_step  # the returns that dynamics maximises; start does not overrate what pays later
    distribution: auto      # of continuous actions: clipped_normal with q, else truncated_normal
    min_std: 0.2
    saturation_scale: 0     # keeps the centre where tanh still passes a gradient
    unimix: 0.01            # share of uniform mixed into each choice
    entropy: 3e-3           # weight of the entropy bonus
    discrete_entropy: 3e-3  # replaces entropy when an action has a discrete part
    normalize_returns: false  # divide advantages by the spread of returns, if above 1
    commit: false           # weigh returns more against that bonus while the entropy stays high
    actor_layers: 2
    critic_layers: 2        # q has one more
    critic_head: normal     # the value's distribution
    slow_critic: none       # a slow copy to bootstrap from (target) or to stay near (regularizer)
    slow_rate: 0.05         # share that the slow copy takes from the critic
    slow_every: 1           # updates between those steps
    replay_value_scale: 0   # a value loss on real steps, which trains the model too
    actor_lr: 1e-3
    critic_lr: 1e-3

  plan2explore:
    members: 5              # networks in the ensemble
    layers: 2
    target: stoch           # what the ensemble predicts: stoch, deter, embed, feat
    offset: 1               # how many steps ahead; 0 predicts the present
    use_action: true        # whether they see the action
    log: false              # reward the logarithm of the disagreement
    intrinsic_scale: 1
    extrinsic_scale: 0      # above 0, the explorer also sees the task reward
    random_share: 0         # of its episodes take random actions, which stay near the start
    center: false           # pay only for more novelty than the batch has on average
    momentum: 1             # of each reward's running size; 1 turns normalisation off
    lr: 1e-3

  model_loss:
    target: kl              # kl, image, vector, reward, continue
    layers: 2
    intrinsic_scale: 1
    extrinsic_scale: 0
    random_share: 0
    center: false
    momentum: 1
    lr: 1e-3

  mppi:
    objective: ""           # path.py:name of f(observation, action, context), maximised in place of the reward
    constraint: ""          # likewise, kept at or below zero
    context: []             # the numbers that they get wherever no context is passed
    preview: false          # an export's context has a row for each step of the plan
    move_cost: []           # weight of each action entry's squared change, in its own units; one number is for all
    max_move: []            # the most that each may change in a step, likewise; none is no limit
    guide: actor_critic     # proposes plans and values their ends; or path.py:Name
    horizon: 12             # decisions in a plan
    iterations: 2           # two more with 20 or more action entries
    samples: 32             # plans scored in each iteration
    guided: 8               # how many of the samples the guide proposes
    elites: 4               # the best of them, which set the next iteration
    particles: 1            # draws of a stochastic model's noise that each sample is scored on
    temperature: 1          # multiplies the scores
    normalize_scores: true  # divide the scores by the elites' std first
    start_from_guide: true  # centre the search on the guide's plan, not on the last one
    min_std: 0.05
    max_std: 0.5            # the spread that a search starts with
    correlation: 0          # of a plan's noise from one step to the next
    # The keys from here on need a model that knows its limits.
    caution: 1              # weight of a penalty on moving further out of the training data
    offset_rate: 0.05       # share of each one-step error that is taken for a lasting load; 0 is off
    gauss_newton: true      # with an objective, refine the last plan in the linearised model

  tdmpc2:
    encoder_units: 256
    encoder_layers: 2
    units: 512
    latent: 512             # a multiple of 8
    critics: 5              # members of the Q ensemble
    task_units: 96          # the task embedding, with several tasks
    frames: 3               # stacked when the observation has an image
    dropout: 0.01           # in Q's first layer
    rho: 0.5                # step t of a window weighs rho to the power of t
    consistency_scale: 20
    reward_scale: 0.1
    value_scale: 0.1
    termination_scale: 1    # 0 removes the head
    entropy: 1e-4           # weight of the prior's entropy bonus
    target_rate: 0.01       # share that Q's target takes from it at each update
    lr: 3e-4
    encoder_lr: 9e-5

  offline:
    history: 1              # observations that the policy sees
    chunk: 1                # actions that it predicts
    execute: 1              # how many of them it takes before predicting again
    latency: 0              # steps from an observation until the action for it takes effect
    relative: false         # diffusion and flows model what a linear function of the vector leaves
    observation_noise: 0    # std added to normalised vectors in training, against overfitting
    reward_shift: 0         # added to each reward, after normalize_reward
    lr_decay: true          # along a cosine, to a tenth at the last of `updates`

  diffusion:
    levels: 20              # of noise
    schedule: cosine        # or vp
    predict: action         # or noise
    sampler: ddpm           # or ddim, which visits ddim_steps of the levels
    ddim_steps: 10
    units: 128
    blocks: 2               # residual blocks
    expansion: 2            # how many times wider a block is inside
    dropout: 0
    average: 0.995          # decay of the averaged weights that act
    lr: 2e-3

  flow:
    predict: action         # the clean chunk, or the velocity towards it
    steps: 10               # of Euler's method, from noise to a chunk
    units: 128
    blocks: 2               # residual blocks
    expansion: 2            # how many times wider a block is inside
    dropout: 0
    average: 0.995          # decay of the averaged weights that act
    lr: 2e-3

  q_chunking:
    samples: 32             # candidate chunks per decision
    target_samples: 4       # and for each target of Q, where they take most of an update's time
    units: 128
    layers: 2
    target_rate: 0.02       # share that Q's target takes from it at each update
    lr: 1e-3

  idql:
    loss: expectile         # of the value; or quantile, exponential
    expectile: 0.8          # or quantile, of Q that the value follows; nearer 1 is greedier
    sharpness: 1            # multiplies advantages in the exponential loss; more is greedier
    resample_weight: auto   # takes the place of expectile or sharpness when resampling
    samples: 32             # candidate actions per decision
    explore: resample       # or argmax
    units: 128
    layers: 2
    target_rate: 0.02       # share that Q's target takes from it at each update
    lr: 1e-3

  ibc:
    optimizer: ranking      # or the paper's derivative_free, autoregressive, langevin; auto picks among those
    units: 64
    blocks: 1
    spectral_norm: false
    counter_examples: auto  # wrong actions per training example
    samples: auto           # candidate actions per decision
    rounds: 3               # of resampling, without derivatives
    langevin_steps: 10      # length of a chain
    langevin_rate: 0.5      # its first step size
    langevin_noise: 1
    langevin_clip: 0.5
    acting_noise: auto      # takes the place of langevin_noise when acting
    polish_rate: 0.5        # the rate of a second chain when acting; 0 is none
    polish_noise: 0
    gradient_penalty: 1     # weight of the penalty on the energy's slope
    average: 0.995          # decay of the averaged weights that act
    lr: 1e-2

  proposal:                 # the learned sampler of ibc.optimizer ranking
    components: 8           # normals in its mixture
    units: 128
    blocks: 2               # residual blocks
    lr: 3e-3

# Our own recipe

recipe:
  normalize_reward: standard
  prefill: auto
  train_every: 2
  expl_hold: 32
  updates: auto
  auto_discount: {lookahead: 100}
  rssm: {act_on: mode}
  world_model:
    dynamics: auto
    reward_head: mean_twohot
    reward_from: move
    reward_gradient: explained
    muon: auto
  actor_critic:
    critic: auto
    starts: 128
    lead: 16
    return_lambda: 0.99
    returns_from: start
    saturation_scale: 0.01
    normalize_returns: true
    commit: true
    critic_head: mean
    slow_critic: target
    actor_lr: 5e-4
    critic_lr: 5e-4
  plan2explore: &explorer {random_share: 0.5, center: true, momentum: 0.99}
  model_loss: *explorer

recipe+pixels:
  prefill: 1000
  pretrain: 100
  train_every: 4
  batch_size: 8
  replay_capacity: 200000
  rssm: {deter: 192, stoch: 24, classes: 8, boost_action: true}
  world_model: {representation_scale: 0.1, reward_scale: 30, reward_gradient: full}
  actor_critic: {return_lambda: 0.95, actor_lr: 1e-3, critic_lr: 1e-3}

# Domains

dmc_vision:
  task: dmc_walker_walk
  action_repeat: 2
  eval_every: 10000
  eval_eps: 3
  observation: {inputs: image}

dmc_proprio:
  task: dmc_walker_walk
  action_repeat: 2
  eval_every: 10000
  observation: {inputs: vector}

atari:
  task: atari_pong
  action_repeat: 4
  steps: 400000
  prefill: 4000
  eval_every: 50000
  eval_eps: 3

crafter:
  task: crafter_reward
  steps: 1000000
  eval_every: 20000

# Behaviours

plan2explore: {expl_behavior: plan2explore}
model_loss: {expl_behavior: model_loss}
random: {expl_behavior: random}
mppi: {behavior: mppi}

constraint:  # Few of the guide's plans may be feasible.
  mppi: {iterations: 3, samples: 48, elites: 6, correlation: 0.8}

objective:  # No critic values the end of a plan, and no actor proposes one.
  mppi: {horizon: 20, samples: 64, guided: 0, elites: 6, start_from_guide: false, max_std: 1, correlation: 0.9}

# Methods. The RSSM recipes set their own networks and losses, so tuning ours never moves them.

dreamer_v1:
  method: rssm
  prefill: 5000
  pretrain: 100
  train_every: 5
  replay_capacity: 5000000
  batch_size: 50
  batch_length: 50
  discount: 0.99
  expl_noise: 0.3
  observation: {normalize: standard}
  network: {units: 400, activation: elu, norm: none, init: glorot, cnn: unpadded, cnn_depth: 32}
  optimizer: {kind: adam, epsilon: 1e-7, clip: 100, adaptive_clip: 0, shrink: 0, warmup: 0}
  rssm: {cell: gru, deter: 200, hidden: 200, stoch: 30, classes: 0, unimix: 0, prior_layers: 1}
  world_model: &v1_model
    objective: reconstruction
    encoder_layers: 4
    decoder_layers: 4
    reward_layers: 2
    continue_layers: 3
    reward_head: normal
    image_scale: 0.5
    vector_scale: auto  # the paper has no vectors, so they are treated as in our recipe
    reward_scale: 1
    continue_scale: 10
    dynamics_scale: 1
    representation_scale: 1
    free_nats: 3
    free_nats_per: batch
    lr: 6e-4
  actor_critic: &v1_actor_critic
    horizon: 15
    return_lambda: 0.95
    gradient: dynamics
    distribution: tanh_normal
    min_std: 1e-4
    unimix: 0
    entropy: 0
    discrete_entropy: 0
    actor_layers: 4
    critic_layers: 3
    critic_head: normal
    slow_critic: none
    replay_value_scale: 0
    actor_lr: 8e-5
    critic_lr: 8e-5
  plan2explore: *explorer  # Only DreamerV2 publishes explorers.
  model_loss: *explorer

dreamer_v1+dmc_vision: &v1_dmc {world_model: {continue_scale: 0}}
dreamer_v1+dmc_proprio: *v1_dmc

dreamer_v2:
  method: rssm
  prefill: 10000
  pretrain: 1
  train_every: 5
  replay_capacity: 2000000
  batch_size: 16
  batch_length: 50
  discount: 0.99
  normalize_reward: tanh
  observation: {normalize: none}
  network: {units: 400, activation: elu, norm: none, init: glorot, cnn: unpadded, cnn_depth: 48}
  optimizer: {kind: adam, epsilon: 1e-5, clip: 100, adaptive_clip: 0, shrink: 1e-6, warmup: 0}
  rssm: {cell: norm_gru, deter: 1024, hidden: 1024, stoch: 32, classes: 32, unimix: 0, prior_layers: 1}
  world_model:
    <<: *v1_model
    reward_layers: 4
    continue_layers: 4
    vector_scale: 0.5
    continue_scale: 1
    dynamics_scale: 0.8
    representation_scale: 0.2
    free_nats: 0
    lr: 1e-4
  actor_critic:
    <<: *v1_actor_critic
    gradient: auto
    distribution: truncated_normal
    min_std: 0.1
    entropy: 2e-3
    discrete_entropy: 2e-3
    critic_layers: 4
    slow_critic: target
    slow_rate: 1
    slow_every: 100
    critic_lr: 2e-4
  plan2explore: {members: 10, layers: 4, target: stoch, log: false, lr: 3e-4}
  model_loss: {layers: 4, lr: 3e-4}

dreamer_v2+dmc_vision: &v2_dmc
  prefill: 2000
  pretrain: 100
  normalize_reward: none
  rssm: {deter: 200, hidden: 200}
  world_model: {continue_scale: 0, free_nats: 1, lr: 3e-4}
  actor_critic: {entropy: 1e-4, critic_lr: 8e-5}
dreamer_v2+dmc_proprio: *v2_dmc
dreamer_v2+atari:
  task_args: {grey: true, sticky: true, full_action_space: true}
  steps: 200000000
  prefill: 200000
  train_every: 16
  discount: 0.999
  rssm: {deter: 600, hidden: 600}
  world_model: {continue_scale: 5, dynamics_scale: 0.08, representation_scale: 0.02, lr: 2e-4}
  actor_critic: {discrete_entropy: 1e-3, actor_lr: 4e-5, critic_lr: 1e-4}
dreamer_v2+crafter:
  discount: 0.999
  network: {norm: layer}
  actor_critic: {discrete_entropy: 3e-3, actor_lr: 1e-4, critic_lr: 1e-4}

dreamer_v3: &v3
  method: rssm
  prefill: 1024
  pretrain: 0
  train_every: 32
  replay_capacity: 5000000
  batch_size: 16
  batch_length: 64
  discount: 0.996997
  observation: {normalize: symlog}
  network: {units: 1024, activation: silu, norm: rms, init: lecun, cnn: pooled, cnn_depth: 64}
  optimizer: {kind: laprop, epsilon: 1e-20, clip: 0, adaptive_clip: 0.3, shrink: 0, warmup: 1000}
  rssm: {cell: block_gru, deter: 8192, hidden: 1024, stoch: 32, classes: 64, unimix: 0.01, prior_layers: 2}
  world_model: &v3_model
    objective: reconstruction
    encoder_layers: 3
    decoder_layers: 3
    reward_layers: 1
    continue_layers: 1
    reward_head: raw_twohot
    image_scale: 1
    vector_scale: 1
    reward_scale: 1
    continue_scale: 1
    dynamics_scale: 1
    representation_scale: 0.1
    free_nats: 1
    free_nats_per: step
    lr: 4e-5
  actor_critic:
    horizon: 15
    return_lambda: 0.95
    gradient: reinforce
    distribution: normal
    min_std: 0.1
    unimix: 0.01
    entropy: 3e-4
    discrete_entropy: 3e-4
    normalize_returns: true
    actor_layers: 3
    critic_layers: 3
    critic_head: raw_twohot
    slow_critic: regularizer
    slow_rate: 0.02
    slow_every: 1
    replay_value_scale: 0.3
    actor_lr: 4e-5
    critic_lr: 4e-5
  plan2explore: *explorer
  model_loss: *explorer

r2dreamer:
  <<: *v3
  world_model: {<<: *v3_model, objective: barlow, barlow_scale: 0.05}

dreamer_v3+dmc_vision: &v3_vision {action_repeat: 1, train_every: 4}
dreamer_v3+dmc_proprio: &v3_proprio
  action_repeat: 1
  train_every: 1
  network: {units: 64, cnn_depth: 4}
  rssm: {deter: 512, hidden: 64, classes: 4}
dreamer_v3+atari: &v3_atari {train_every: 4}
dreamer_v3+crafter: &v3_crafter {train_every: 2}
r2dreamer+dmc_vision: &r2_dmc
  action_repeat: 2
  train_every: 2
  replay_capacity: 500000
  network: {units: 256, cnn_depth: 16}
  rssm: {deter: 2048, hidden: 256, classes: 16}
r2dreamer+dmc_proprio: *r2_dmc
r2dreamer+atari: {<<: *r2_dmc, action_repeat: 4, train_every: 8}
r2dreamer+crafter: *v3_crafter

tdmpc2:
  method: tdmpc2
  behavior: mppi
  prefill: auto
  pretrain: auto
  train_every: 1
  batch_size: 256
  batch_length: 4
  discount: auto
  observation: {normalize: none}
  optimizer: {kind: adam, epsilon: 1e-8, clip: 20, adaptive_clip: 0, shrink: 0, warmup: 0}
  mppi:
    horizon: 3
    iterations: 6
    samples: 512
    guided: 24
    elites: 64
    particles: 1
    temperature: 0.5
    normalize_scores: false
    start_from_guide: false
    min_std: 0.05
    max_std: 2

tdmpc2+atari: {prefill: 4000}

diffusion_bc: {method: diffusion_bc, batch_size: 256, updates: 10000, normalize_reward: scale}

flow_bc:
  method: flow_bc
  batch_size: 256
  updates: 10000
  normalize_reward: scale
  offline: {relative: true}

q_chunking:
  method: q_chunking
  batch_size: 128
  updates: 10000
  prefill: 0
  pretrain: 0
  train_every: 1
  normalize_reward: scale
  offline: {chunk: 5, execute: 5}
  flow: {predict: velocity, steps: 5, units: 64, blocks: 1}

idql:
  method: idql
  batch_size: 256
  updates: 10000
  prefill: 0
  pretrain: 0
  train_every: 1
  normalize_reward: scale
  diffusion: {levels: 5, units: 64}

ibc: {method: ibc, batch_size: 128, updates: 10000, normalize_reward: scale, network: {norm: none}}

# The offline methods' published settings, in place of our CPU-sized ones.

diffusion_bc+published:
  batch_size: 256
  updates: 200000
  network: {activation: mish, norm: layer}
  optimizer: {epsilon: 1e-8, clip: 0, warmup: 500, beta1: 0.95}
  offline: {history: 2, chunk: 16, execute: 8}
  diffusion:
    levels: 100
    schedule: cosine
    predict: noise
    sampler: ddpm
    units: 1024
    blocks: 3
    expansion: 4
    dropout: 0
    average: 0.9999
    lr: 1e-4

idql+published:
  batch_size: 512
  updates: 3000000
  discount: 0.99
  network: {activation: mish, norm: layer}
  optimizer: {epsilon: 1e-8, clip: 0}
  diffusion:
    levels: 5
    schedule: vp
    predict: noise
    sampler: ddpm
    units: 256
    blocks: 3
    expansion: 4
    dropout: 0.1
    average: 0.999
    lr: 3e-4
  idql:
    expectile: 0.7
    samples: 64
    explore: argmax
    units: 256
    layers: 2
    target_rate: 0.005
    lr: 3e-4

q_chunking+published:
  batch_size: 256
  updates: 1000000
  discount: 0.99
  normalize_reward: none
  optimizer: {epsilon: 1e-8, clip: 0}
  offline: {chunk: 5, execute: 5, lr_decay: false}
  flow: {predict: velocity, steps: 10, units: 512, blocks: 2, expansion: 1, average: 0, lr: 3e-4}
  q_chunking: {samples: 32, target_samples: 32, units: 512, layers: 4, target_rate: 0.005, lr: 3e-4}

ibc+published:  # The D4RL settings. docs/offline.md has those for the particle task and Push-T.
  batch_size: 512
  updates: 100000
  network: {activation: relu, norm: none, init: small}
  optimizer: {epsilon: 1e-7, clip: 0}
  ibc:
    optimizer: langevin
    units: 512
    blocks: 4
    spectral_norm: true
    counter_examples: 8
    samples: 512
    langevin_steps: 100
    langevin_rate: 0.5
    langevin_noise: 0.5
    langevin_clip: 0.5
    acting_noise: 1
    polish_rate: 1e-5
    polish_noise: 0.5
    gradient_penalty: 1
    average: 0
    lr: 5e-4

# Sizes. They apply after every method and domain, whatever the order.

dreamer_v3+size1m: &v3_1m {network: {units: 64, cnn_depth: 4}, rssm: {deter: 512, hidden: 64, classes: 4}}
dreamer_v3+size12m: &v3_12m {network: {units: 256, cnn_depth: 16}, rssm: {deter: 2048, hidden: 256, classes: 16}}
dreamer_v3+size25m: &v3_25m {network: {units: 384, cnn_depth: 24}, rssm: {deter: 3072, hidden: 384, classes: 24}}
dreamer_v3+size50m: &v3_50m {network: {units: 512, cnn_depth: 32}, rssm: {deter: 4096, hidden: 512, classes: 32}}
dreamer_v3+size100m: &v3_100m {network: {units: 768, cnn_depth: 48}, rssm: {deter: 6144, hidden: 768, classes: 48}}
dreamer_v3+size200m: &v3_200m {network: {units: 1024, cnn_depth: 64}, rssm: {deter: 8192, hidden: 1024, classes: 64}}
dreamer_v3+size400m: &v3_400m {network: {units: 1536, cnn_depth: 96}, rssm: {deter: 12288, hidden: 1536, classes: 96}}
r2dreamer+size1m: *v3_1m
r2dreamer+size12m: *v3_12m
r2dreamer+size25m: *v3_25m
r2dreamer+size50m: *v3_50m
r2dreamer+size100m: *v3_100m
r2dreamer+size200m: *v3_200m
r2dreamer+size400m: *v3_400m
tdmpc2+size1m: {tdmpc2: {encoder_units: 256, units: 384, latent: 128, encoder_layers: 2, critics: 2}}
tdmpc2+size5m: {tdmpc2: {encoder_units: 256, units: 512, latent: 512, encoder_layers: 2, critics: 5}}
tdmpc2+size19m: {tdmpc2: {encoder_units: 1024, units: 1024, latent: 768, encoder_layers: 3, critics: 5}}
tdmpc2+size48m: {tdmpc2: {encoder_units: 1792, units: 1792, latent: 768, encoder_layers: 4, critics: 5}}
tdmpc2+size317m: {tdmpc2: {encoder_units: 4096, units: 4096, latent: 1376, encoder_layers: 5, critics: 8}}

# What tfwm 0.1.0 gave an agent, so that its weight files fit. Runs and saved agents need no preset.

release_0_1: {hindsight: 0, action_masks: false, ibc: {optimizer: auto}}
recipe+release_0_1:
  normalize_reward: scale
  auto_discount: {lookahead: 20}
  rssm: {act_on: sample}
  world_model: {dynamics: rssm, reward_head: twohot, reward_from: state}
  actor_critic: {commit: false, critic_head: twohot, slow_critic: none}

# Cost. These apply last, whatever the order.

laptop: {}
dreamer_v1+laptop: &dreamer_laptop {batch_size: 16, batch_length: 32, actor_critic: {starts: 256}}
dreamer_v2+laptop: *dreamer_laptop
dreamer_v3+laptop: *dreamer_laptop
r2dreamer+laptop: *dreamer_laptop
dreamer_v3+dmc_proprio+laptop: {train_every: 4}
r2dreamer+dmc_proprio+laptop: {train_every: 4}
r2dreamer+dmc_vision+laptop: {train_every: 4}
tdmpc2+laptop:
  batch_size: 128
  eval_every: 20000
  eval_eps: 3
  observation: {normalize: standard}
  tdmpc2: {target_rate: 0.05}  # a short run has too few updates for a slow target
  mppi: {samples: 128, iterations: 3, guided: 8, elites: 16}

debug:
  steps: 200
  prefill: 60
  pretrain: 2
  train_every: 10
  updates: 10
  replay_capacity: 10000
  batch_size: 4
  batch_length: 6
  time_limit: 40
  eval_every: 100
  eval_eps: 1
  jit: false
  network: {units: 16, cnn_depth: 2}
  rssm: {deter: 16, hidden: 16, stoch: 4, classes: 4, memory: 4, context: 4, rollout: 3, members: 2, modes: 2}
  world_model: {encoder_layers: 1, decoder_layers: 1, reward_layers: 1, continue_layers: 1}
  actor_critic: {horizon: 3, starts: 8, lead: 0, actor_layers: 1, critic_layers: 1}
  plan2explore: {members: 2, layers: 1}
  model_loss: {layers: 1}
  mppi: {horizon: 2, iterations: 2, samples: 8, guided: 2, elites: 3}
  tdmpc2: {encoder_units: 16, encoder_layers: 2, units: 16, latent: 16, critics: 2, task_units: 4}
  diffusion: {levels: 3, ddim_steps: 2, units: 16, blocks: 1}
  flow: {steps: 2, units: 16, blocks: 1}
  q_chunking: {samples: 4, target_samples: 2, units: 16, layers: 1}
  proposal: {components: 3, units: 16, blocks: 1}
  idql: {samples: 4, units: 16, layers: 1}
  ibc: {units: 16, blocks: 1, counter_examples: 4, samples: 8, langevin_steps: 3}
dreamer_v1+debug: {rssm: {classes: 0}}
