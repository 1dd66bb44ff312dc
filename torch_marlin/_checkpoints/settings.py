"""A checkpoint's quantization settings, wherever and however they were saved."""

from collections.abc import Collection, Sequence
from typing import Any

from .folder import SIDE_FILES, Folder

_REQUIRED = object()


class Settings:
    """A JSON object whose null values count as absent, and whose keys and words may be in any letter case."""

    def __init__(self, where: str, values: Any) -> None:
        if not isinstance(values, dict):
            raise ValueError(f"{where}: must be a JSON object, got {values!r}")
        self.where = where
        self.values = {key.strip().lower(): value for key, value in values.items() if value is not None}

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        value = self.values.get(key, default)
        if value is _REQUIRED:
            raise ValueError(f"{self.where}.{key}: is missing")
        if kind is int and isinstance(value, float) and value.is_integer():
            return int(value)
        if kind is float and isinstance(value, int):
            return float(value)
        if value is not default and not isinstance(value, kind):
            raise ValueError(f"{self.where}.{key}: must be of type {kind.__name__}, got {value!r}")
        return value

    def choice(self, key: str, supported: Sequence[Any], default: Any = _REQUIRED) -> Any:
        value = self.get(key, type(supported[0]), default)
        word = value.strip().lower() if isinstance(value, str) else value
        if word not in supported and value is not default:
            raise ValueError(f"{self.where}.{key}: must be one of {list(supported)}, got {value!r}")
        return word

    def refuse_others(self, known: Collection[str]) -> None:
        """A key that is false, zero or empty is not set."""
        for key, value in self.values.items():
            if value and key not in known:
                raise ValueError(
                    f"{self.where}.{key}: must be absent, since torch_marlin does not apply it and it may change "
                    f"what the weights compute, got {value!r}"
                )

    def section(self, key: str) -> "Settings":
        return Settings(f"{self.where}.{key}", self.values.get(key, {}))


def take_settings(folder: Folder, config: dict[str, Any]) -> Settings:
    """Removes the settings from `config`. A side file supplies what it lacks. Empty if nothing is quantized."""
    values: dict[str, Any] = {}
    where = "quantization_config"
    for name, method in SIDE_FILES.items():
        if name in folder.files:
            side = Settings(name, folder.json(name))
            values |= ({"quant_method": method} if method else {}) | side.values | side.section("quantization").values
            where = name
    for holder in (config.get("text_config"), config):
        if isinstance(holder, dict):
            for key in [key for key in holder if key.lower() in ("quantization_config", "compression_config")]:
                own = holder.pop(key)
                # Release 0.1.0 left its options for loading in the saves of float models.
                if own and not (isinstance(own, dict) and own.get("quant_method") == "torch_marlin"):
                    where = "config.json: quantization_config"
                    values |= Settings(where, own).values
    return Settings(where, values)
