"""Makes TRL's output head work on a CPU as it does on a GPU, so that no ratio measures its CPU fallback."""

from importlib import import_module

import torch

from scripts.bench.peers import TRL_CURRENT, use_trl


def use_current_trl() -> None:
    """Make `import trl` find the current release, with the behaviour that it has on a GPU.

    With Triton, its head scores only answer tokens, and one fused kernel goes over each tile of logits.
    Without it, the head would score prompts and padding too, and a dozen operators would each go over the tile.
    """
    use_trl(TRL_CURRENT)
    if torch.cuda.is_available():
        return
    trainers, kernels = (vars(import_module(f"trl.{it}")) for it in ("trainer.utils", "kernels.chunked_logprob"))
    assert "_use_triton" in trainers, "this release of TRL decides in another way which tokens to score"
    trainers["_use_triton"] = lambda _device: True
    for name in ("_forward_tile", "_backward_tile"):
        kernels[name] = torch.compile(kernels[name], dynamic=True)
