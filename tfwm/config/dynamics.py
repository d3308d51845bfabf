"""Which RSSM and which critic auto comes to, and which keys each reads. No TensorFlow."""

from tfwm.config.schema import Config
from tfwm.core.errors import UsageError

_WIDEST_LINEAR = 1024  # Readings and action entries. A linear term costs the square of that.
_RESIDUAL_KEYS = ("memory", "context", "rollout", "members", "modes")
_LATENT_KEYS = ("encoder_layers", "decoder_layers", "representation_scale", "free_nats")
_FOR_Q = ("auto", "clipped_normal")
_KEYS_OF_V = ("lead", "returns_from", "critic_head", "slow_critic", "slow_every")


def choose_dynamics(config: Config, *, has_images: bool, width: int) -> str:
    """Auto is the residual RSSM, unless something rules that out.

    Args:
        width: The entries of the encoded vector and action together.
    """
    model, normalize = config.world_model, config.observation.normalize
    obstacles = {
        "an observation with images": has_images,
        f"over {_WIDEST_LINEAR:,} readings and action entries": width > _WIDEST_LINEAR,
        f"observation.normalize {normalize}": normalize != "standard",
        "network.encoder": config.network.encoder != "auto",
        "world_model.decoder": model.decoder != "auto",
        "world_model.objective barlow": model.objective == "barlow",
        "world_model.stored_states": model.stored_states,
    }
    found = [name for name, is_there in obstacles.items() if is_there]
    if model.dynamics == "auto":
        return "rssm" if found else "residual"
    if model.dynamics == "residual" and found:
        raise UsageError(
            f"The residual RSSM predicts standardised vectors directly, so it cannot take "
            f"{' or '.join(found)}. Drop that, or set world_model.dynamics to auto."
        )
    return model.dynamics


def choose_critic(config: Config, *, has_images: bool, width: int) -> str:
    """Auto is Q with the residual RSSM, unless a setting asks for what only V has."""
    settings = config.actor_critic
    asked = {
        f"gradient {settings.gradient}": settings.gradient != "auto",
        f"distribution {settings.distribution}": settings.distribution not in _FOR_Q,
        "replay_value_scale": settings.replay_value_scale > 0,
    }
    found = [f"actor_critic.{name}" for name, is_there in asked.items() if is_there]
    if settings.critic == "auto":
        is_residual = choose_dynamics(config, has_images=has_images, width=width) == "residual"
        return "q" if is_residual and not found else "v"
    if settings.critic == "q" and found:
        raise UsageError(
            f"actor_critic.critic q cannot take {' or '.join(found)}. Drop that, or set it to auto."
        )
    return settings.critic


def only_reader(key: str) -> tuple[str, str] | None:
    """If only one RSSM or one critic reads `key`, the key that chooses it, and its name."""
    section, _, name = key.partition(".")
    if section == "actor_critic" and name in _KEYS_OF_V:
        return "actor_critic.critic", "v"
    if key == "world_model.rollout_scale" or (section == "rssm" and name in _RESIDUAL_KEYS):
        return "world_model.dynamics", "residual"
    is_latent = section == "world_model" and name.startswith(_LATENT_KEYS)
    if is_latent or (section == "rssm" and name != "hidden"):
        return "world_model.dynamics", "rssm"
    return None
