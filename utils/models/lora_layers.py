"""The forward passes of peft's layers, where its own are lossy or slow. peft still holds and saves the weights."""

from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from tercet.utils.models.expert_layers import GROUPED, WITHOUT_WAITS, Product


def take_over(model: nn.Module) -> list[nn.Module]:
    """Returns the layers that read their children's weights without calling them."""
    layers: list[Any] = list(model.modules())
    summing = {nn.Linear: _Linear, Conv1D: _Conv1D}
    for layer in layers:
        if type(layer) is TrainableTokensLayer:
            layer.__class__ = _TokenRow
        elif type(layer) is lora.ParamWrapper:
            layer.__class__ = _AdaptedExperts
        elif type(layer) is lora.Linear and layer.weight.dtype != torch.float32 and type(layer.base_layer) in summing:
            layer.__class__, layer.base_layer.__class__ = _Adapted, summing[type(layer.base_layer)]
    return [layer for layer in layers if type(layer) in (_TokenRow, _AdaptedExperts)]


def factors(layer: Any) -> tuple[Tensor, Tensor]:
    """An adapter's down and up matrices in fp32, the second with its scale."""
    (name,) = layer.active_adapters
    return layer.lora_A[name].weight.float(), layer.lora_B[name].weight.float() * layer.scaling[name]


def update_of(layer: Any) -> Tensor | None:
    """What a plain adapter adds to its weight, in fp32. None for any other module."""
    if not isinstance(layer, lora.Linear | lora.ParamWrapper) or layer.lora_variant or any(layer.lora_bias.values()):
        return None
    down, up = factors(layer)
    if isinstance(layer, lora.Linear):
        return (up @ down).T if layer.fan_in_fan_out else up @ down
    if layer.get_param().ndim != 3:
        return None
    down, up = _by_expert(layer, down, up)
    return (down @ up).mT if layer._did_swap_in_out_features else down @ up


def _by_expert(layer: Any, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """From peft's layout to [experts, inputs, rank] and [experts, rank, outputs]."""
    return down.unflatten(0, (layer.num_experts, -1)).mT, up.unflatten(1, (-1, layer.num_experts)).permute(2, 1, 0)


class _AdaptedExperts(lora.ParamWrapper):
    """peft builds every expert's merged weight for each call, and a gradient of that size. It also rounds the sum.

    Here the adapter's products are added to the layer's own, in fp32, wherever that multiplies with the stack.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        experts = self.get_base_layer()
        if hasattr(experts, "is_transposed") and experts.config._experts_implementation in (GROUPED, WITHOUT_WAITS):
            return self.base_layer(*args, **kwargs | {"adapters": (*kwargs.get("adapters", ()), self)})
        with _AddingAdapter(self) as adding:
            outputs = self.base_layer(*args, **kwargs)
        if not adding.products:
            raise RuntimeError(f"{type(experts).__name__} multiplies with its experts in a way that LoRA cannot follow")
        return outputs.to(args[0].dtype) if args else outputs

    def added_to(self, outputs: Tensor, inputs: Tensor, product: Product, is_transposed: bool) -> Tensor:
        """`is_transposed` says whether the layer stores its stack as [experts, inputs, outputs]."""
        if self.disable_adapters:
            return outputs.float()
        (name,) = self.active_adapters
        down, up = _by_expert(self, self.lora_A[name].weight, self.lora_B[name].weight)
        if self._did_swap_in_out_features == is_transposed:  # peft took the stack the other way round
            down, up = up.mT, down.mT
        spare = -down.shape[2] % 8  # the grouped kernel wants rows of whole 16 bytes
        down, up = _row_major(nn.functional.pad(down, (0, spare))), _row_major(nn.functional.pad(up, (0, 0, 0, spare)))
        return outputs.float().add(product(product(inputs, down), up), alpha=self.scaling[name])


def _row_major(stack: Tensor) -> Tensor:
    """A contiguous copy, also when compiled: Inductor chooses a copy's layout freely, unless strides are named."""
    _, rows, columns = stack.shape
    return stack.contiguous().as_strided(stack.shape, (rows * columns, columns, 1))


class _AddingAdapter(TorchFunctionMode):
    """Finds the products with an adapter's stack inside a forward pass of transformers' own."""

    def __init__(self, layer: _AdaptedExperts) -> None:
        super().__init__()
        self.layer, self.weight, self.products = layer, layer.get_param(), 0

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        is_product = len(args) > 1 and ("grouped_mm" in name or name == "bmm")
        if not is_product or not (args[1] is self.weight or args[1]._base is self.weight):
            return function(*args, **kwargs)
        self.products += 1

        def product(inputs: Tensor, weights: Tensor) -> Tensor:
            return function(inputs.to(weights.dtype), weights, *args[2:], **kwargs)

        return self.layer.added_to(product(*args[:2]), args[0], product, args[1] is self.weight)


class _Adapted(lora.Linear):
    """peft adds the adapter's output to the layer's once that is rounded, which loses most of a small update.

    Here the layer's product adds onto the adapter's, and the sum is rounded once.
    """

    def forward(self, inputs: Tensor) -> Tensor:
        (name,) = self.active_adapters
        if self.disable_adapters:  # ZeRO-3 prefetches only while every pass calls the same modules
            self.lora_B[name](self.lora_A[name](inputs[:0]))
            return self.base_layer(inputs)
        return self.base_layer(inputs, self.lora_B[name](self.lora_A[name](inputs)), self.scaling[name])


class _Linear(nn.Linear):
    def forward(self, inputs: Tensor, update: Tensor | None = None, scale: float = 0.0) -> Tensor:
        return _summed(self, False, inputs, update, scale)


class _Conv1D(Conv1D):
    def forward(self, inputs: Tensor, update: Tensor | None = None, scale: float = 0.0) -> Tensor:
        return _summed(self, True, inputs, update, scale)


def _summed(layer: Any, transposed: bool, inputs: Tensor, update: Tensor | None, scale: float) -> Tensor:
    """The bias comes last with or without an update, so an adapter that is still zero changes no bit."""
    update = None if update is None else update.flatten(0, -2)
    outputs = _Sum.apply(inputs.flatten(0, -2), layer.weight, transposed, update, scale)
    return (outputs if layer.bias is None else outputs + layer.bias).unflatten(0, inputs.shape[:-1])


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, transposed: bool, update: Tensor | None, scale: float
    ) -> Tensor:
        ctx.save_for_backward(weight)  # the parameter itself, not a view: ZeRO-3 refills it in place
        ctx.transposed, ctx.scale = transposed, scale
        matrix = weight if transposed else weight.T
        return inputs @ matrix if update is None else torch.addmm(update, inputs, matrix, beta=scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None, Tensor | None, None]:
        ((weight,), wanted) = ctx.saved_tensors, ctx.needs_input_grad
        to_inputs = gradient @ (weight.T if ctx.transposed else weight) if wanted[0] else None
        to_update = (gradient if ctx.scale == 1 else gradient * ctx.scale) if wanted[3] else None
        return to_inputs, None, None, to_update, None


class _TokenRow(TrainableTokensLayer):
    """The end token's trained row in a frozen embedding or output layer.

    peft would copy the whole table for every call, make the host wait, and compute a gradient for every row.
    """

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.base_layer(inputs)
        if self.disable_adapters:
            return outputs
        (name,) = self.active_adapters
        (token,), row = self.token_indices[name], self.trainable_tokens_delta[name][0]
        if isinstance(self.base_layer, nn.Embedding):
            scale = getattr(self.base_layer, "embed_scale", 1)
            return torch.where((inputs == token)[..., None], row * scale, outputs).to(outputs.dtype)
        change = inputs.float() @ (row.float() - self.trainable_tokens_original[name][0].float())
        return _AddToColumn.apply(outputs, change, token)


class _AddToColumn(torch.autograd.Function):
    """In place. Told of that, autograd would copy all the logits' gradients."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, change: Tensor, column: int) -> Tensor:
        ctx.column = column
        logits.data[..., column] += change
        return logits.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, gradient[..., ctx.column].to(torch.float32, copy=True), None
