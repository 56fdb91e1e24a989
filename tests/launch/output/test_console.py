import json
import os
import re
import socket
import subprocess
import termios
from contextlib import suppress

from support.launching import FRESH, write

BOTH = "import os, sys; print('out', os.environ['RANK']); print('err', os.environ['RANK'], file=sys.stderr)"


def screen(data):
    """The rows that a terminal shows after these bytes."""
    rows, column = [""], 0
    for piece in re.findall(r"\x1b\[[0-9;]*[A-Za-z]|.", data.decode(), re.DOTALL):
        if piece == "\n":
            rows.append("")
        elif piece == "\r":
            column = 0
        elif piece == "\x1b[K":
            rows[-1] = rows[-1][:column]
        elif len(piece) == 1:
            rows[-1] = rows[-1][:column].ljust(column) + piece + rows[-1][column + 1 :]
            column += 1
    return [row.rstrip() for row in rows if row]


def test_lines_never_tear_and_are_never_markup(launch, tmp_path):
    source = """
        import os, sys
        for _ in range(30):
            for _ in range(10):
                sys.stdout.write(os.environ["RANK"] * 10_000)
            print()
        print("[bold]x[/bold] :smile:", end="")
    """
    lines = launch("-n", 3, *FRESH, write(tmp_path / "talk.py", source)).ends().stdout.splitlines()
    texts = {rank: [rank * 100_000] * 30 + ["[bold]x[/bold] :smile:"] for rank in "012"}
    assert sorted(lines) == sorted(
        texts["0"] + [f"[rank{rank}] {text}" for rank in "12" for text in texts[rank]]
    )


def test_a_bar_stays_on_one_row_of_a_terminal_while_another_rank_prints(launch, tmp_path):
    source = """
        import os, sys, time
        def wait_for(name):
            while not os.path.exists(name):
                time.sleep(0.01)
        if os.environ["RANK"] == "0":
            sys.stderr.write(f"\\r{sys.stderr.isatty()} {os.get_terminal_size(2).columns}  10%")
            wait_for("printed")
            sys.stderr.write("\\rdone at 100%\\n")
        else:
            wait_for("drawn")
            print("hello")
    """
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 88))
    run = launch("-n", 2, *FRESH, write(tmp_path / "bar.py", source), stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while data := terminal.read(4096):
            shown += data
            if screen(shown) == ["[rank0] True 80  10%"]:
                (tmp_path / "drawn").touch()
            if screen(shown) == ["[rank1] hello", "[rank0] True 80  10%"]:
                (tmp_path / "printed").touch()
    run.ends()
    assert screen(shown) == ["[rank1] hello", "[rank0] done at 100%"]


def test_logs_are_laid_out_as_torchruns(launch, tmp_path):
    script = write(tmp_path / "talk.py", BOTH)
    flags = ["--log-dir", "logs", "--rdzv-id", "job", "--redirects", "0:2", "--tee", "1:3,2:1"]
    flags += ["--local-ranks-filter", "0,1", "--duplicate-stdout-filters", "out 2"]
    run = launch("-n", 3, *FRESH, *flags, script).ends()
    assert sorted(run.stdout.splitlines()) == ["[default1]:out 1", "out 0"]
    assert run.stderr == "[default1]:err 1\n"
    (attempt,) = tmp_path.glob("logs/job_*/attempt_0")
    assert {str(file.relative_to(attempt)): file.read_text() for file in attempt.rglob("*.log")} == {
        "0/stderr.log": "err 0\n",
        "1/stdout.log": "out 1\n",
        "1/stderr.log": "err 1\n",
        "2/stdout.log": "out 2\n",
        "filtered_stdout.log": "[default2]:out 2\n",
    }


def test_each_attempts_log_has_its_traceback(launch, tmp_path):
    launch(
        *FRESH, "--log-dir", "logs", "-r", 3, "--max-restarts", 1, write(tmp_path / "bad.py", "1 / 0")
    ).ends(1)
    folders = list(tmp_path.glob("logs/*/attempt_*/0"))
    assert len(folders) == 2
    for folder in folders:
        assert "ZeroDivisionError" in (folder / "stderr.log").read_text()
        assert "ZeroDivisionError" in json.loads((folder / "error.json").read_text())["message"]["message"]


def test_the_prefix_follows_torchruns_template(launch):
    env = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "${role_name}/${rank}| "}
    assert launch("--no-python", "echo", "hi", env=env).ends().stdout == "default/0| hi\n"
    flag = "--log-line-prefix-template=${hostname}: "
    assert launch(flag, "--no-python", "echo", "hi").ends().stdout == f"{socket.gethostname()}: hi\n"


def test_one_ranks_bytes_pass_unchanged_in_both_directions(launch):
    run = launch("--no-python", "cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert run.process.communicate(b"\xff\ra\0", timeout=60)[0] == b"\xff\ra\0"


def test_the_job_ends_when_nobody_reads_it_any_more(launch):
    run = launch("-n", 2, "--no-python", "yes", stdout=subprocess.PIPE)
    run.process.stdout.readline()
    run.process.stdout.close()
    run.ends(141)


def test_a_signal_is_heard_while_the_reader_is_stuck(launch):
    run = launch("-n", 2, "--shutdown-timeout", 600, "--no-python", "yes", stdout=subprocess.PIPE)
    with run.process.stdout:
        run.process.stdout.readline()
        run.process.terminate()
        run.ends(143)
