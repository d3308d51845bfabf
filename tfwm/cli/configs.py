"""`tfwm configs`."""

from collections.abc import Sequence

from tfwm.config.keys import nest, to_settings
from tfwm.config.loading import defaults_path, load_config, preset_names
from tfwm.config.yaml_files import dump


def show(names: Sequence[str]) -> int:
    """Prints the commented defaults and the presets' names, or else what `names` resolve to."""
    if names:
        config = load_config(names)
        # Without opening the task, these are the signs that its observation has an image.
        images = config.observation.inputs in ("image", "both")
        images |= any(task.startswith(("atari_", "crafter_")) for task in config.task)
        print(dump(nest(to_settings(load_config(names, pixels=images)))), end="")
        return 0
    text = defaults_path().read_text()
    print(text[text.index("defaults:") : text.index("recipe+pixels:")], end="")
    print(f"# Presets: {', '.join(preset_names())}")
    return 0
