"""DeepSpeed's config for one model: ours, with the user's --deepspeed_config merged in."""

import copy
import difflib
from pathlib import Path
from typing import Any

import torch

from tercet.utils import distributed
from tercet.utils.engine import backend
from tercet.utils.engine.role import Role
from tercet.utils.errors import UserError
from tercet.utils.files import read_json
from tercet.utils.models import four_bit
from tercet.utils.options.flags import DataFlags, TrainFlags

# DeepSpeed ignores top-level keys that it does not know, so a misspelt one would pass unseen.
OPEN_KEYS = (
    *("zero_optimization", "fp16", "bf16", "aio", "data_types", "communication_data_type", "comms_logger"),
    *("prescale_gradients", "gradient_predivide_factor", "flops_profiler", "wall_clock_breakdown", "timers"),
    *("memory_breakdown", "dump_state", "steps_per_print", "tensorboard", "wandb", "csv_monitor", "comet"),
    *("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "weight_quantization"),
)
# What flags decide, and which flags.
OWNED = {
    "train_batch_size": "the --per_device_... batch sizes",
    "train_micro_batch_size_per_gpu": "the --per_device_... batch sizes",
    "gradient_accumulation_steps": "--gradient_accumulation_steps",
    "optimizer": "--learning_rate, --weight_decay and --adam_betas",
    "scheduler": "--lr_scheduler_type and --num_warmup_steps",
    "activation_checkpointing": "--gradient_checkpointing",
}
MUST_AGREE = {
    "gradient_clipping": "--max_grad_norm",
    "fp16.enabled": "--dtype",
    "bf16.enabled": "--dtype",
    "bf16.check_grad_overflow": "--max_skipped_steps",
    "zero_optimization.stage": "--{}zero_stage",
}


def deepspeed_settings(role: Role, flags: DataFlags) -> dict[str, Any]:
    options = role.options
    bucket = min(role.anatomy.total, 200_000_000)
    zero: dict[str, Any] = {"stage": options.zero_stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    memory = {"device": "cpu", "pin_memory": distributed.device().type == "cuda"}
    if options.offload and options.trained:
        zero["offload_optimizer"] = memory
    if options.offload and options.zero_stage == 3:
        zero["offload_param"] = dict(memory)
    ours = {
        # Tercet counts micro-batches and scales the loss itself, since their number varies from step to step.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "bf16": {"enabled": role.dtype == torch.bfloat16, "check_grad_overflow": True},
        "fp16": {"enabled": role.dtype == torch.float16, "initial_scale_power": 12, "hysteresis": 1},
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler
        # From the third update on, this timer would wait for the device in every pass, which no CUDA graph can do.
        "timers": {"throughput": {"enabled": False}},
    }
    if options.trained and role.dtype != torch.float32:
        # Summed in half precision, over micro-batches or over ranks, a gradient loses a little with every term.
        ours["communication_data_type"] = "fp32"
        ours["data_types"] = {"grad_accum_dtype": "fp32" if options.zero_stage else None}  # stage 0: see `backend`
    if not isinstance(flags, TrainFlags):
        return ours
    ours["gradient_clipping"] = flags.max_grad_norm
    if flags.deepspeed_config is None:
        return ours
    theirs = _read(flags.deepspeed_config)
    if not options.trained:
        theirs.get("zero_optimization", {}).pop("offload_optimizer", None)
        theirs.get("zero_optimization", {}).pop("stage", None)
    merged = _merged(ours, theirs, "", role, flags)
    for key, least in (("offload_optimizer", 1), ("offload_param", 3)):
        offload = merged["zero_optimization"].get(key, {})
        if offload.get("nvme_path"):  # engines that shared a folder would overwrite each other's files
            offload["nvme_path"] += (
                f"/{options.prefix}{'trained' if options.trained else 'frozen'}-{role.spec.fingerprint}"
            )
        if offload.get("device", "none") != "none" and options.trained and options.zero_stage < least:
            raise UserError(f"{flags.deepspeed_config}: {key} needs --{options.prefix}zero_stage {least} or more.")
    return merged


def _read(path: str) -> dict[str, Any]:
    theirs = read_json(Path(path))
    if not isinstance(theirs, dict):
        raise UserError(f"{path} must hold a JSON object.")
    for key, value in theirs.items():
        if key in OWNED and value != "auto":
            raise UserError(f"{path}: {key} conflicts with {OWNED[key]}. Remove it, and use the flags.")
        if key not in (*OPEN_KEYS, *OWNED, *MUST_AGREE):
            close = difflib.get_close_matches(key, OPEN_KEYS, 1)
            raise UserError(
                f"{path}: unknown or unsupported key {key!r}." + (f" Did you mean {close[0]}?" if close else "")
            )
    return theirs


def _merged(ours: dict[str, Any], theirs: dict[str, Any], path: str, role: Role, flags: TrainFlags) -> dict[str, Any]:
    merged = copy.deepcopy(ours)
    for key, value in theirs.items():
        name = path + key
        if isinstance(value, dict):
            merged[key] = _merged(ours.get(key, {}), value, f"{name}.", role, flags)
        elif value == "auto":
            continue
        elif name in MUST_AGREE and value != ours[key]:
            flag = MUST_AGREE[name].format(role.options.prefix)
            raise UserError(f"{flags.deepspeed_config}: {name} is {value}, which conflicts with {flag} ({ours[key]}).")
        else:
            merged[key] = value
    return merged


def check_settings(role: Role, flags: TrainFlags) -> None:
    """Refuse now what peft or DeepSpeed would refuse after the weights have loaded."""
    options = role.options
    role.anatomy.trained(options)
    if options.four_bit:
        if options.trained and not options.lora_dim:
            raise UserError(f"--load_in_4bit freezes the weights, so it needs --{options.prefix}lora_dim, such as 16.")
        if options.zero_stage == 3:
            raise UserError(
                "ZeRO-3 cannot shard or offload four-bit weights. Use --zero_stage 2, or drop --load_in_4bit."
            )
        four_bit.require_library()
    settings = deepspeed_settings(role, flags)
    if flags.deepspeed_config is None and role.dtype != torch.float16:
        return
    if not flags.dry_run and not backend.supports(role.dtype):
        raise UserError("DeepSpeed has no fp16 on this device. Use --dtype bf16 or fp32.")
    try:
        backend.validate(settings)
    except (ValueError, AssertionError, TypeError) as error:
        raise UserError(f"DeepSpeed refuses {flags.deepspeed_config}: {error}") from error
