"""The GPUs that the null GPU can pose as, and the speeds from which times are predicted."""

from dataclasses import dataclass

MIB = 2**20
CONTEXT_BYTES = 600 * MIB  # what CUDA itself takes of a card
LAUNCH_SECONDS = 2e-6
HOST_LINK = 25e9  # bytes a second between the host and the device


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # that one block may use
    memory_bytes: int
    peak_flops: float  # dense bf16, from the data sheet. MFU is a share of this.
    product_flops: float  # what a large matrix product is taken to reach
    attention_flops: float  # what FlashAttention 2 is taken to reach
    bandwidth: float  # of its memory, in bytes a second
    link: float  # bytes a second that it sends to other ranks

    @property
    def variables(self):
        """The environment from which the driver reads it."""
        values = {
            "NAME": self.name,
            "MAJOR": self.capability[0],
            "MINOR": self.capability[1],
            "MULTIPROCESSORS": self.multiprocessors,
            "SHARED_BYTES": self.shared_bytes,
            "MEMORY_BYTES": self.memory_bytes,
            "CONTEXT_BYTES": CONTEXT_BYTES,
        }
        return {f"NULL_GPU_{name}": str(value) for name, value in values.items()}


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 232448, 81089 * MIB, 989e12, 798e12, 330e12, 3.0e12, 360e9),
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 166912, 81153 * MIB, 312e12, 270e12, 190e12, 1.8e12, 230e9),
    "4090": Card("NVIDIA GeForce RTX 4090", (8, 9), 128, 101376, 24080 * MIB, 165e12, 155e12, 140e12, 0.9e12, 20e9),
}
