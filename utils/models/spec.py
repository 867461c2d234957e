"""What can be known about a model without loading its weights."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as IMAGE_TEXT_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from tercet.utils.errors import UserError, first_line
from tercet.utils.models.legacy import is_legacy_scorer
from tercet.utils.storage import hub
from tercet.utils.tokens.contract import read_card


@dataclass(frozen=True)
class ModelSpec:
    path: str
    folder: Path  # where its files lie on this machine
    commit: str | None  # on the hub
    config: Any
    trust_remote_code: bool = False
    from_scratch: bool = False
    in_format_1: bool = False  # for a run that began with a release which held some models in another way

    @property
    def family(self) -> Literal["causal", "encoder", "encoder-decoder"]:
        if self.config.is_encoder_decoder:
            return "encoder-decoder"
        return "encoder" if self.config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES else "causal"

    @property
    def is_multimodal(self) -> bool:
        return self.config.get_text_config() is not self.config and self.config.model_type in IMAGE_TEXT_NAMES

    @property
    def has_own_head(self) -> bool:
        """Whether it is a body with Tercet's scoring head beside it."""
        return (self.folder / hub.SCORE_FILE).is_file()

    @property
    def positions(self) -> int | None:
        return positions_of(self.config)

    @property
    def width(self) -> int:
        return self.config.get_text_config().hidden_size

    @cached_property
    def card(self) -> dict[str, Any]:
        return read_card(self.path)

    @cached_property
    def is_legacy_scorer(self) -> bool:
        return not self.from_scratch and is_legacy_scorer(self.folder)

    @property
    def is_classifier(self) -> bool:
        return any(name.endswith("ForSequenceClassification") for name in self.config.architectures or ())

    @property
    def has_scoring_head(self) -> bool:
        return not self.from_scratch and (self.is_classifier or self.has_own_head or self.is_legacy_scorer)

    @cached_property
    def fingerprint(self) -> str:
        """Tells models apart wherever they lie, from the config and samples of the weight files."""
        config = json.loads((self.folder / "config.json").read_bytes())
        digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode() + (self.commit or "").encode())
        files = [*self.folder.glob("*.safetensors"), *self.folder.glob("pytorch_model*.bin")]
        for file in () if self.commit else sorted(files):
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

    def require_positions(self, asked: int, flag: str) -> None:
        rope = getattr(self.config.get_text_config(), "rope_parameters", None) or {}
        stretch = rope.get("factor", 1) if rope.get("rope_type") == "dynamic" else 1
        if self.positions and asked > self.positions * stretch:
            raise UserError(f"{flag} is {asked}, but {self.path} has only {self.positions} positions.")
        if asked < 2:
            raise UserError(f"{flag} must be at least 2.")


def positions_of(config: Any) -> int | None:
    text = config.get_text_config()
    limits = (getattr(text, name, None) for name in ("max_position_embeddings", "n_positions", "max_seq_len"))
    return next((limit for limit in limits if limit and limit > 0), None)


def inspect_model(path: str, trust_remote_code: bool = False, from_scratch: bool = False) -> ModelSpec:
    folder, commit = hub.folder_of(path), hub.commit_of(path)
    if not (folder / "config.json").is_file():
        inside = sorted(
            str(it.parent) for pattern in ("*", "rlhf/actor") for it in folder.glob(f"{pattern}/config.json")
        )
        raise UserError(
            f"{path} holds no config.json." + (f" Did you mean {' or '.join(inside[:4])}?" if inside else "")
        )
    if not (commit or from_scratch or _holds_weights(folder)):
        raise UserError(f"{path} holds no weights. To start from its config alone, pass --from_scratch.")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, StrictDataclassError) as error:
        if "trust_remote_code" in str(error):
            raise UserError(f"{path} ships its own code. If you trust it, pass --trust_remote_code.") from error
        raise UserError(f"Cannot open the model {path}: {first_line(error)}") from error
    for part in (config, config.get_text_config()):
        if quantised := getattr(part, "quantization_config", None):
            raise UserError(
                f"{path} is already quantised ({dict(quantised).get('quant_method', 'bitsandbytes')}), and cannot be "
                "trained as it is. Start from its unquantised release, with --load_in_4bit if memory is short. If "
                "there is none, make one with transformers: load it with dequantize=True in its quantisation config "
                "(fp8, mxfp4) or call dequantize() on it (bitsandbytes), and then save_pretrained."
            )
    return ModelSpec(path, folder, commit, config, trust_remote_code, from_scratch)


def _holds_weights(folder: Path) -> bool:
    return any((folder / name).is_file() for name in hub.SAFE_WEIGHTS + hub.PICKLED_WEIGHTS)
