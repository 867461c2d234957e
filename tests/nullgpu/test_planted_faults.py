"""The null GPU notices faults that only a GPU would have. A reward function's file plants each one in a real run."""

import textwrap

import pytest


@pytest.fixture
def planted(null_gpu, model, pairs, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")

    def run(code, status):
        file = tmp_path / "fault.py"
        reward = "def reward(completions):\n    return [0] * len(completions)\n"
        file.write_text(f"import torch\n{textwrap.dedent(code)}\n{reward}")
        flags = {"actor_model_name_or_path": model("Qwen3-0.6B", num_hidden_layers=2), "data_path": pairs(16)}
        flags |= {"algorithm": "grpo", "max_answer_seq_len": 16, "max_steps": 1, "eval_fraction": 0}
        return null_gpu("rlhf", reward_function=f"{file}:reward", output_dir=tmp_path / "out", status=status, **flags)

    return run


def test_running_out_of_memory(planted):
    code = """
        from tercet.utils.models import head
        log_probs, leaked = head.log_probs, []

        def leaking(*arguments):
            leaked.append(torch.empty(30 * 2**30, dtype=torch.uint8, device="cuda"))
            return log_probs(*arguments)

        head.log_probs = leaking
    """
    report = planted(code, status=1)
    assert "CUDA out of memory. Tried to allocate 30.00 GiB" in report["error"] and 60 < report["peak_gib"] < 79


def test_a_host_wait_inside_a_capture(planted):
    code = """
        from tercet.utils.generation.draw import Rule
        draw = Rule.draw

        def waiting(rule, logits, *arguments):
            if torch.cuda.is_current_stream_capturing():
                logits[0, 0].item()
            return draw(rule, logits, *arguments)

        Rule.draw = waiting
    """
    report = planted(code, status=0)
    assert any(entry.startswith("CUDA graphs") and "capture" in entry for entry in report["given_up"])


def test_a_cpu_tensor_in_a_cuda_operator(planted):
    code = """
        from tercet.training.step3_rlhf_finetuning import update
        update.upload = lambda values, device: torch.from_numpy(values)
    """
    assert "Expected all tensors to be on the same device" in planted(code, status=1)["error"]
