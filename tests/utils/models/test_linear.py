import copy

import pytest
import torch
from pytest import approx
from transformers.pytorch_utils import Conv1D

from tercet.utils.models import linear
from tests.support import metrics, save_model


def swapped(layer):
    faster = copy.deepcopy(layer)
    linear.use_onednn(faster)
    if type(faster) is type(layer):
        pytest.skip("oneDNN is only for x86 machines without a GPU")
    return faster


@pytest.mark.parametrize("rows", [(0,), (1,), (2, 37)])
@pytest.mark.parametrize(
    "make", [lambda: torch.nn.Linear(300, 257), lambda: torch.nn.Linear(8, 20_001, False), lambda: Conv1D(257, 300)]
)
def test_outputs_and_gradients_are_those_of_the_stock_layer(make, rows):
    torch.manual_seed(0)
    stock = make()
    inputs = torch.randn(*rows, getattr(stock, "in_features", 300), requires_grad=True)
    found = []
    for layer in (stock, swapped(stock)):
        outputs = layer(inputs).relu_()
        found.append([outputs, *torch.autograd.grad(outputs.square().sum(), [inputs, *layer.parameters()])])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "flags",
    [
        {"gradient_checkpointing": True, "zero_stage": 2},
        {"zero_stage": 3},
        {"lora_dim": 4, "zero_stage": 3, "gradient_checkpointing": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.slow
def test_training_is_the_same_with_and_without(train, tmp_path, monkeypatch, eager_release, family, flags):
    flags = flags | {"model_name_or_path": save_model(tmp_path / "model", family), "deepspeed_config": eager_release}
    stock = train("sft", "stock", **flags)
    monkeypatch.setattr(linear, "FEWEST_WEIGHTS", 0)
    swapped(torch.nn.Linear(2, 2))
    assert metrics(train("sft", "onednn", **flags), "grad_norm") == approx(metrics(stock, "grad_norm"), rel=1e-4)
