"""Following a page of the manual, block by block, as its reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# Rounding differs between machines. Counts of tensors and of nodes must still agree.
MEASURED = re.compile(r"\d+\.\d+(e-\d+)?|\de-\d+|\d+,\d{3}|\b1$")


def blocks(page, section=None):
    """The language and the text of each code block in a page, or under one of its headings."""
    text = (ROOT / page).read_text(encoding="utf-8")
    if section:
        pattern = rf"^(##+) {re.escape(section)}\n(.*?)(?=^##+ |\Z)"
        text = re.search(pattern, text, re.MULTILINE | re.DOTALL)[2]
    found = FENCE.findall(text)
    assert found, f"no code in {page}"
    return found


def shell(command, status=0):
    """What `command` prints. `python`, `pytest` and `tracediff` are those under test."""
    prelude = [
        f'python() {{ "{sys.executable}" "$@"; }}',
        'pytest() { python -m pytest "$@"; }',
        'tracediff() { python -m tracediff "$@"; }',
        "pip() { :; }",  # The test extra has installed what the pages ask for.
    ]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    # `-n auto` gets one worker, which starts sooner.
    settings = {"PATH": path, "PYTEST_XDIST_AUTO_NUM_WORKERS": "1"}
    result = subprocess.run(
        ["bash", "-ec", "\n".join([*prelude, command])],
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=600,
    )
    assert result.returncode == status, f"$ {command}\n{result.stdout}"
    return result.stdout


def follow(blocks, edited=None, same_model=True):
    """Run the blocks. A diff changes the file `edited`.

    A transcript's lines must all be printed. On a stand-in for the page's model, only its
    outcome must be the same.
    """
    for language, text in blocks:
        if named := re.match(r"(?:#|//) (\S+\.(?:py|rs))\n", text):
            Path(named[1]).write_text(text, encoding="utf-8")
        elif language == "python":
            shell(f"python - <<'END'\n{text}END")
        elif language == "sh":
            os.chdir(shell(text + "echo; pwd").splitlines()[-1])
        elif language == "yaml":
            shell("\n".join(re.findall(r"- run: (.*)", text)))
        elif language == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
                printed = _plain(shell(command, status=int("✗" in shown)))
                for line in shown.splitlines() if same_model else ():
                    assert _plain(line) in printed, f"$ {command}"
        elif language == "diff":
            before, after = (line[1:] for line in text.splitlines())
            source = Path(edited).read_text()
            assert source.count(before) == 1
            Path(edited).write_text(source.replace(before, after))
        else:
            raise AssertionError(f"nothing runs a block of {language}")


def _plain(text):
    return " ".join(" ".join(MEASURED.sub("#", line) for line in text.splitlines()).split())
