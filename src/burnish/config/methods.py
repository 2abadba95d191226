"""The built-in methods, by the name of their command."""

from burnish.config.grpo import GRPO
from burnish.config.settings import Settings

SETTINGS: dict[str, type[Settings]] = {each.method: each for each in (GRPO,)}
