import json
import os
import socket
import subprocess
import termios
from contextlib import suppress

import pyte
import pytest
from support.launching import OARLOCK, write

from oarlock.launch.loop import Loop
from oarlock.launch.output.terminal import Terminal

BOTH = "import os, sys; print('out', os.environ['RANK']); print('err', os.environ['RANK'], file=sys.stderr)"


def screen(data):
    """The rows that a terminal shows after these bytes."""
    emulator = pyte.Screen(88, 24)
    pyte.ByteStream(emulator).feed(data)
    return [row.rstrip() for row in emulator.display if row.strip()]


def on_terminal(launch, *args, watch=lambda rows: None):
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 88))
    run = launch(*args, stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while data := terminal.read(4096):
            shown += data
            watch(screen(shown))
    run.ends()
    return screen(shown)


def test_lines_never_tear_and_are_never_markup(launch_warm, tmp_path):
    source = """
        import os, sys
        for _ in range(30):
            for _ in range(10):
                sys.stdout.write(os.environ["RANK"] * 10_000)
            print()
        print("[bold]x[/bold] :smile:", end="")
    """
    lines = launch_warm("-n", 3, write(tmp_path / "talk.py", source)).ends().stdout.splitlines()
    texts = {rank: [rank * 100_000] * 30 + ["[bold]x[/bold] :smile:"] for rank in "012"}
    assert sorted(lines) == sorted(
        texts["0"] + [f"[rank{rank}] {text}" for rank in "12" for text in texts[rank]]
    )


def test_a_bar_stays_on_one_row_of_a_terminal_while_another_rank_prints(launch_warm, tmp_path):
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

    def watch(rows):
        if rows == ["[rank0] True 80  10%"]:
            (tmp_path / "drawn").touch()
        if rows == ["[rank1] hello", "[rank0] True 80  10%"]:
            (tmp_path / "printed").touch()

    rows = on_terminal(launch_warm, "-n", 2, write(tmp_path / "bar.py", source), watch=watch)
    assert rows == ["[rank1] hello", "[rank0] done at 100%"]


@pytest.mark.parametrize("drawers", ["0", "01"])
def test_nested_bars_erase_no_line(launch_warm, tmp_path, drawers):
    source = f"""
        import os, time, tqdm
        options = dict(mininterval=0, disable=os.environ["RANK"] not in "{drawers}")
        for epoch in tqdm.trange(3, desc="epochs", **options):
            for step in tqdm.trange(2, desc="steps", leave=False, **options):
                time.sleep(0.07)
                print("line", epoch, step)
    """
    rows = on_terminal(launch_warm, "-n", 2, write(tmp_path / "bars.py", source))
    lines = [
        f"{label}line {epoch} {step}" for label in ("", "[rank1] ") for epoch in range(3) for step in (0, 1)
    ]
    assert sorted(row for row in rows if "line" in row) == sorted(lines)
    assert sum("epochs: 100%" in row for row in rows) == len(drawers)
    assert not any("steps" in row for row in rows)


def drawn(*writes):
    """The rows after each (source, bytes) has been shown. Source None is the user, typing."""
    shown = bytearray()
    terminal = Terminal(Loop(), lambda data: shown.extend(data.replace(b"\n", b"\r\n")))
    for source, data in writes:
        shown.extend(data) if source is None else terminal.feed(source, f"{source} ".encode(), data)
        terminal.print(b"")
    return screen(bytes(shown))


def test_on_a_terminal_the_prefix_follows_each_return():
    assert drawn(("a", b"10% of it\r20%\n")) == ["a 20% of it"]


def test_a_source_redraws_its_own_rows_and_never_anothers():
    redraw = [("a", b"\r\x1b[2K\x1b["), ("a", b"1A\x1b[2Knew\nrows")]
    assert drawn(("a", b"old\nones"), *redraw) == ["a new", "a rows"]
    assert drawn(("a", b"old\nones"), ("b", b"kept\n"), *redraw) == ["a old", "b kept", "a new", "a rows"]


def test_what_is_typed_at_a_prompt_stays():
    assert drawn(("a", b"name? "), (None, b"Ada\r\n"), ("a", b"hello\n")) == ["a name? Ada", "hello"]


def test_logs_are_laid_out_as_torchruns(launch_warm, tmp_path):
    script = write(tmp_path / "talk.py", BOTH)
    flags = ["--log-dir", "logs", "--rdzv-id", "job", "--redirects", "0:2", "--tee", "1:3,2:1"]
    flags += ["--local-ranks-filter", "0,1", "--duplicate-stdout-filters", "out 2"]
    run = launch_warm("-n", 3, *flags, script).ends()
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


def test_each_attempts_log_has_its_traceback(launch_warm, tmp_path):
    launch_warm("--log-dir", "logs", "-r", 3, "--max-restarts", 1, write(tmp_path / "bad.py", "1 / 0")).ends(
        1
    )
    folders = list(tmp_path.glob("logs/*/attempt_*/0"))
    assert len(folders) == 2
    for folder in folders:
        assert "ZeroDivisionError" in (folder / "stderr.log").read_text()
        assert "ZeroDivisionError" in json.loads((folder / "error.json").read_text())["message"]["message"]


def test_the_prefix_follows_torchruns_template(launch_warm):
    env = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "${role_name}/${rank}| "}
    assert launch_warm("--no-python", "echo", "hi", env=env).ends().stdout == "default/0| hi\n"
    flag = "--log-line-prefix-template=${hostname}: "
    assert launch_warm(flag, "--no-python", "echo", "hi").ends().stdout == f"{socket.gethostname()}: hi\n"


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


def test_a_restart_needs_no_room_for_logs(launch_warm):
    script = "[ $TORCHELASTIC_RESTART_COUNT = 1 ] || { sleep 0.2; rm -r logs; touch logs; exit 1; }"
    run = launch_warm(
        "--max-restarts", 1, "--log-dir", "logs", "-t", 3, "--no-python", "sh", "-c", script
    ).ends()
    assert run.stderr.count("are incomplete") == 1


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_that_cannot_be_written_is_no_success(launch_warm, tmp_path):
    with open("/dev/full", "w") as full:
        run = launch_warm(
            "--no-python", "sh", "-c", "echo result; sleep 0.2; touch finished", stdout=full
        ).ends(1)
        plan = subprocess.run([*OARLOCK, "plan"], stdout=full, stderr=subprocess.PIPE, text=True, timeout=60)
    assert "No space left" in run.stderr and (tmp_path / "finished").exists()
    assert (plan.returncode, plan.stderr.count("\n")) == (1, 1), plan.stderr
