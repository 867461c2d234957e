"""DeepSpeed itself. Every use of its internals is in this file."""

import logging
import os
import warnings
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from tercet.utils import distributed
from tercet.utils.models.networks import Network

MOMENTS = ("exp_avg", "exp_avg_sq")


@cache
def _deepspeed() -> Any:
    """Imported on first use, since that takes seconds and a dry run does without."""
    os.environ.setdefault("DS_ACCELERATOR", distributed.device().type)  # spares its search, and a warning on stdout
    import deepspeed

    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # DeepSpeed's calls
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # The first engine would fill this by running the compiler, only to build a shared-memory op on a CPU.
    # That takes a while, and a build that is killed leaves a lock that hangs the next start.
    deepspeed.ops.__compatible_ops__ = {}
    deepspeed.runtime.bf16_optimizer.see_memory_usage = lambda *_, **__: None  # it prints, and resets the peak
    return deepspeed


def initialize(network: Network, config: dict[str, Any], optimizer: Any = None) -> Any:
    """An engine around a network that is still on the CPU."""
    _deepspeed().init_distributed(dist_init_required=False)
    if config["zero_optimization"]["stage"] == 3:
        # Shards one tensor at a time. The engine would first move the whole model to the GPU.
        _deepspeed().zero.Init(module=network, config_dict_or_path=config)
        # These read their children's weights without calling them.
        recurrent = [it for it in network.modules() if any(isinstance(child, nn.Conv1d) for child in it.children())]
        heads = filter(None, [network.model.get_output_embeddings()] if network.packable else [])
        for layer in (*recurrent, *heads, *(network.adapter.readers if network.adapter else [])):
            for weight in (weight for child in layer.children() for weight in child.parameters()):
                _deepspeed().zero.register_external_parameter(layer, weight)
        for module in network.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(distributed.device()))
    engine = _deepspeed().initialize(model=network, optimizer=optimizer, config=config, dist_init_required=False)[0]
    if config["zero_optimization"]["stage"] == 0:
        _sum_gradients_in_fp32(engine, [weight for weight in network.parameters() if weight.requires_grad])
    elif config["zero_optimization"]["stage"] == 3:
        _end_prefetches_with_their_pass(engine)
        if optimizer:
            _prefetch_for_training(engine)
    if optimizer and engine.fp16_enabled():
        _hold_loss_scale_during_step(engine.optimizer)
        if config["zero_optimization"]["stage"] == 0:
            _apply_loss_scale_without_zero(engine)
    return engine


def _apply_loss_scale_without_zero(engine: Any) -> None:
    """Multiply the loss by the scale that the fp16 optimizer divides by, and have that report an unscaled norm.

    `engine.backward` scales the loss only for a ZeRO optimizer. At stage 0 the scaling lies in the optimizer's own
    `backward`, which the engine never calls.
    """
    wrapper, backward, step = engine.optimizer, engine.backward, engine.optimizer.step

    def scaled_backward(loss: Tensor) -> None:
        backward(loss.float() * wrapper.loss_scale)

    def step_with_unscaled_norm() -> None:
        scale = wrapper.loss_scale
        step()
        wrapper._global_grad_norm /= scale

    engine.backward, wrapper.step = scaled_backward, step_with_unscaled_norm


def _hold_loss_scale_during_step(wrapper: Any) -> None:
    """Change the loss scale only after a step. DeepSpeed would double it first, and so halve that step's gradient."""
    update_scale, step = wrapper._update_scale, wrapper.step
    overflows: list[bool] = []

    def step_and_update_scale() -> None:
        step()
        while overflows:
            update_scale(overflows.pop())

    wrapper._update_scale, wrapper.step = overflows.append, step_and_update_scale


def stage_0_loss_scale(scaler: Mapping[str, float]) -> float:
    """Return the scale in a saved `OptimizerState.loss_scaler` of ZeRO stage 0, or 1 for any other stage's."""
    is_of_stage_0 = "cur_iter" in scaler and "min_scale" not in scaler
    return scaler["cur_scale"] if is_of_stage_0 else 1.0


def _coordinator(engine: Any) -> Any:
    return getattr(engine.optimizer, "parameter_offload", engine.optimizer).get_param_coordinator()


def _end_prefetches_with_their_pass(engine: Any) -> None:
    """ZeRO-3 prefetches for a backward pass even if none follows. Nothing else could gather those weights then."""
    coordinator = _coordinator(engine)

    def after_pass(*_: object) -> None:
        if not torch.is_grad_enabled():
            coordinator._clean_inflight_param_registry()

    engine.module.register_forward_hook(after_pass)


def _prefetch_for_training(engine: Any) -> None:
    """ZeRO-3 prefetches in the order of one recorded pass. If that had no backward part, it starts over for ever."""
    coordinator, recorded_training = _coordinator(engine), False

    def before_pass(*_: object) -> None:
        nonlocal recorded_training
        if torch.is_grad_enabled() and not recorded_training and not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()
        if coordinator.is_invalid_trace():  # so this pass will be recorded
            recorded_training = torch.is_grad_enabled()

    engine.module.register_forward_pre_hook(before_pass, prepend=True)


def _sum_gradients_in_fp32(engine: Any, weights: list[nn.Parameter]) -> None:
    """Without ZeRO, DeepSpeed has no setting for this, but it takes gradients in whichever dtype torch keeps them."""
    average = engine.buffered_allreduce_fallback

    def reduce(**settings: Any) -> None:
        for weight in weights:
            if weight.grad is None:  # unused on this rank
                weight.grad = torch.zeros_like(weight, dtype=torch.float32)
        if distributed.world_size() > 1:  # one rank would copy all gradients to a buffer and back
            average(**settings)

    for weight in weights:
        weight.grad_dtype = torch.float32
    engine.buffered_allreduce_fallback = reduce
    if checker := getattr(engine.optimizer, "overflow_checker", None):
        checker.has_overflow_serial = _any_not_finite  # its own waits for the device once for each tensor


def _any_not_finite(weights: list[nn.Parameter]) -> bool:
    return not torch.nn.utils.get_total_norm([it.grad for it in weights if it.grad is not None]).isfinite()


def recover(engine: Any) -> None:
    """After an exception in a forward pass under ZeRO-3: forget the modules that it was in, and free their weights."""
    _leave_modules(engine).append(engine.module)
    engine.empty_partition_cache()


def destroy(engine: Any) -> None:
    """Remove DeepSpeed's hooks and records, which would keep the weights alive through a later stage."""
    _leave_modules(engine)  # recomputing a checkpointed layer stops early, inside one of its modules
    engine.destroy()


def _leave_modules(engine: Any) -> list[nn.Module]:
    """Take the engine's modules off ZeRO-3's process-wide stack of running ones, and return that stack."""
    entered, own = _deepspeed().runtime.zero.parameter_offload.FWD_MODULE_STACK, set(engine.module.modules())
    entered[:] = [module for module in entered if module not in own]
    return entered


def validate(config: dict[str, Any]) -> None:
    _deepspeed().DeepSpeedConfig(config | {"train_batch_size": None})


def supports(dtype: torch.dtype) -> bool:
    return dtype != torch.float16 or _deepspeed().get_accelerator().is_fp16_supported()


def cpu_adam(groups: list[dict[str, Any]], **settings: Any) -> Any:
    """DeepSpeed's own AdamW, which NVMe offload needs. It is compiled on first use."""
    return _deepspeed().ops.adam.DeepSpeedCPUAdam(groups, adamw_mode=True, **settings)


def whole(weight: nn.Parameter) -> Tensor:
    """A weight in full, also under ZeRO-3, where all ranks must call this together."""
    if not hasattr(weight, "ds_id"):
        return weight.detach()
    with _deepspeed().zero.GatheredParameters(weight):
        return weight.detach().clone()


class OptimizerState:
    """This rank's part of each trained weight's fp32 master copy ("weight") and Adam moments, flattened."""

    def __init__(self, engine: Any, optimizer: Any) -> None:
        self._wrapper, self._adam, self._stage = engine.optimizer, optimizer, engine.zero_optimization_stage()
        self.unsharded = self._stage == 0
        self._masters: dict[Tensor, Tensor] = {}
        self._linked = False
        self.set_step_count(0)  # the half-precision wrapper has taken a step, to make the moments
        if self.unsharded and self._wrapper is not optimizer:  # half precision without ZeRO
            for halves, masters in zip(self._wrapper.fp16_groups, self._wrapper.fp32_groups, strict=True):
                self._masters |= zip(halves, masters, strict=True)

    def span(self, weight: Any) -> tuple[int, int]:
        """Where this rank's part starts and stops."""
        if self._stage == 3:
            size, rank = weight.ds_tensor.ds_numel, distributed.rank()
            return min(size * rank, weight.ds_numel), min(size * (rank + 1), weight.ds_numel)
        if self.unsharded:
            return 0, weight.numel()
        place = weight._hp_mapping and weight._hp_mapping.lp_fragment_address
        return (place.start, place.start + place.numel) if place else (0, 0)

    def read(self, weight: Any, kind: str) -> Tensor:
        """The moments exist once the optimizer has taken a step."""
        (start, stop), moment = self.span(weight), kind if kind in MOMENTS else None
        if self._stage == 3:
            return self._wrapper.get_local_fp32_param(weight, moment).detach()[: stop - start]
        if self.unsharded:
            master = self._masters.get(weight, weight)
            return (self._adam.state[master][moment] if moment else master).detach().view(-1)
        if moment:
            self._link()
        return weight._hp_mapping.get_hp_fragment(moment).detach() if stop else torch.empty(0)

    def write(self, weight: Any, kind: str, values: Tensor) -> None:
        if self._stage < 3:
            self.read(weight, kind).copy_(values)
        else:  # its part may lie on an NVMe drive
            padded = nn.functional.pad(values, (0, weight.ds_tensor.ds_numel - len(values)))
            self._wrapper.set_local_hp_param(padded, weight, kind if kind in MOMENTS else None)

    def set_step_count(self, count: int) -> None:
        for state in self._adam.state.values():
            state["step"] = state["step"] * 0 + count

    @property
    def loss_scaler(self) -> dict[str, float]:
        return {name: value for name, value in self._scaler_fields().items() if type(value) in (int, float)}

    @loss_scaler.setter
    def loss_scaler(self, values: dict[str, float]) -> None:
        fields = self._scaler_fields()
        fields.update({name: value for name, value in values.items() if name in fields})

    def _link(self) -> None:
        """ZeRO 1 and 2 look for the moments once, after stepping only the first group, and so miss the others."""
        if not self._linked:
            self._wrapper._hp_optimizer_states_linked = False
            self._wrapper._lazy_init_hp_params_optimizer_state()
            self._linked = True

    def _scaler_fields(self) -> dict[str, Any]:
        scaler = getattr(self._wrapper, "loss_scaler", None) or getattr(self._wrapper, "loss_scale_config", None)
        return vars(scaler) if scaler else {}
