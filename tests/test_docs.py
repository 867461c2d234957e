"""The manual, held to the code."""

import re
import shlex
import sys

import pytest

from scripts.write_references import COMMANDS, WRITERS
from tercet.training.pipeline import read_stages
from tercet.utils.options.help import described
from tercet.utils.options.parser import names, resolve, split
from tests.support import ROOT, execute, read_rows, save_model, summary

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
def test_the_tutorial_runs(tmp_path):
    model, page = save_model(tmp_path / "tiny", max_position_embeddings=512), ROOT / "docs/tutorial.md"
    script = "".join(blocks(page, "bash")).replace("HuggingFaceTB/SmolLM2-135M", str(model))
    log = execute("bash", "-euc", script.replace("max_steps: 16", "max_steps: 2"), cwd=tmp_path)
    assert (
        "Against the model that you supplied" in log
        and summary(tmp_path / "comparison")["verdict"]["finding"] == "undecided"
    )
    assert len(read_rows(tmp_path / "answers.jsonl")) == 3
    assert re.search(
        r"^shorter \d", execute(sys.executable, "-c", "".join(blocks(page, "python")), cwd=tmp_path), re.MULTILINE
    )


def test_the_references_are_those_of_the_code():
    for file, writer in WRITERS.items():
        assert file.read_text() == writer(), "run scripts/write_references.py"
    assert all(flag.text for kind in COMMANDS.values() for flag in described(kind))


def test_commands_in_the_docs_have_only_real_flags():
    lines = [line for page in PAGES for it in blocks(page, "bash") for line in it.replace("\\\n", " ").splitlines()]
    commands = [
        shlex.split(line.partition(" > ")[0], comments=True)[1:] for line in lines if line.startswith("tercet ")
    ]
    assert len(commands) > 20
    for command, *argv in commands:
        if command in COMMANDS:
            assert resolve(split(argv), names(COMMANDS[command])).keys() == split(argv).keys()
        elif command == "run" and not argv[0].endswith(".yaml"):
            assert read_stages(argv).sft.data_path


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings], (
                    page.name,
                    anchor,
                )
