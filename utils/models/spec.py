"""What can be known about a model without loading its weights."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.utils import cached_file

from tercet.utils.contract import read_card
from tercet.utils.errors import UserError, first_line
from tercet.utils.models.legacy import is_legacy_scorer

DEFAULT_LENGTH = 2048
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class ModelSpec:
    path: str
    config: Any
    trust_remote_code: bool = False
    from_scratch: bool = False

    @property
    def family(self) -> Literal["causal", "encoder", "encoder-decoder"]:
        if self.config.is_encoder_decoder:
            return "encoder-decoder"
        return "encoder" if self.config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES else "causal"

    @property
    def positions(self) -> int | None:
        text = self.config.get_text_config()
        limits = (getattr(text, name, None) for name in ("max_position_embeddings", "n_positions", "max_seq_len"))
        return next((limit for limit in limits if limit and limit > 0), None)

    @cached_property
    def card(self) -> dict[str, Any]:
        return read_card(self.path)

    @cached_property
    def is_legacy_scorer(self) -> bool:
        return not self.from_scratch and is_legacy_scorer(self.path)

    @property
    def is_classifier(self) -> bool:
        return any(name.endswith("ForSequenceClassification") for name in self.config.architectures or ())

    @property
    def has_scoring_head(self) -> bool:
        return not self.from_scratch and (self.is_classifier or self.is_legacy_scorer)

    @cached_property
    def fingerprint(self) -> str:
        """Tells models apart wherever they lie, from the config and samples of the weight files."""
        config_file = Path(cached_file(self.path, "config.json"))
        digest = hashlib.sha256(json.dumps(json.loads(config_file.read_bytes()), sort_keys=True).encode())
        if not Path(self.path).is_dir():
            digest.update(config_file.parent.name.encode())  # the hub's commit
        for file in sorted([*Path(self.path).glob("*.safetensors"), *Path(self.path).glob("pytorch_model*.bin")]):
            with file.open("rb") as stream:
                for part in range(64):
                    stream.seek(file.stat().st_size * part // 64)
                    digest.update(stream.read(1 << 16))
        return digest.hexdigest()[:16]

    def require_causal(self, role: str) -> None:
        if self.family != "causal":
            advice = " Only step 1 trains encoder-decoder models." if self.family == "encoder-decoder" else ""
            raise UserError(
                f"{self.path} is an {self.family} model, but {role} must be a causal language model.{advice}"
            )

    def length_limit(self, asked: int | None, flag: str) -> int:
        if asked is None:
            return min(self.positions or DEFAULT_LENGTH, DEFAULT_LENGTH)
        if self.positions and asked > self.positions:
            raise UserError(f"{flag} is {asked}, but {self.path} has only {self.positions} positions.")
        if asked < 2:
            raise UserError(f"{flag} must be at least 2.")
        return asked


def inspect_model(path: str, trust_remote_code: bool = False, from_scratch: bool = False) -> ModelSpec:
    folder = Path(path).expanduser()
    if folder.is_dir():
        path = str(folder)
        if not (folder / "config.json").is_file():
            inside = sorted(str(config.parent) for config in folder.glob("*/config.json"))
            raise UserError(f"{path} holds no config.json." + (f" Did you mean {inside[0]}?" if inside else ""))
        if not from_scratch and not any((folder / name).is_file() for name in WEIGHT_FILES):
            raise UserError(f"{path} holds no weights. To start from its config alone, pass --from_scratch.")
    elif folder.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path):
        raise UserError(f"The model {path} is not a folder. Give the folder that holds config.json, or a hub id.")
    try:
        config = AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise UserError(f"{path} ships its own code. If you trust it, pass --trust_remote_code.") from error
        raise UserError(f"Cannot open the model {path}, as a folder or on the hub: {first_line(error)}") from error
    return ModelSpec(path, config, trust_remote_code, from_scratch)
