"""The null GPU: a mock CUDA driver on which torch's real CUDA code runs at full model size, and computes nothing.

torch's argument checks, choice of kernels, allocator, graph capture and compiler are all real, and so is DeepSpeed.
docs/null-gpu.md says how to use it, and what it cannot show.
"""
