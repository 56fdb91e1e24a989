import codecs

import pytest

from oarlock import ConfigError
from oarlock.config.sources import read_settings

CLEAN = '[parallel]\nmode = "ddp"  # café\nworld_size = 4\n\n[parallel.pipeline]\nstage_count = 2\n'
SETTINGS = {"mode": "ddp", "world_size": 4, "pipeline.stage_count": 2}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "job.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_settings(path)

    return read


SAVED = {
    "clean": CLEAN,
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-16 unmarked": CLEAN.encode("utf-16-le"),
    "utf-16 big unmarked": CLEAN.encode("utf-16-be"),
    "utf-32 big": codecs.BOM_UTF32_BE + CLEAN.encode("utf-32-be"),
    "cr cr lf": CLEAN.replace("\n", "\r\r\n"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "hard spaces": CLEAN.replace(" ", "\xa0"),
    "capitals": CLEAN.upper(),
    "quoted numbers": CLEAN.replace("4", '"4"').replace("2", "' 2'"),
    "whole floats": CLEAN.replace("4", "4.0"),
    "dashes": CLEAN.replace("_", "-"),
    "dotted": 'parallel.mode = "ddp"\nparallel.world_size = 4\nparallel.pipeline = {stage_count = 2}',
    "other tables": f'mode = "train"\n[data]\npath = "x"\nsize = 9\n{CLEAN}[optimizer]\nlr = 0.1\n',
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(read, form):
    assert read(SAVED[form]) == SETTINGS


@pytest.mark.parametrize("content", ["", "# nothing yet\n", "[parallel]\n"])
def test_every_key_is_optional(read, content):
    assert read(content) == {}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('mode = "ddp"\nworld_size = 2\n', "mode is outside [parallel]; put the header [parallel] above it"),
        ("world_size = 2\n[parallel]\n", "world_size is outside [parallel]"),
        ("[parallel]\n[tensor]\nsize = 2\n", "write its header as [parallel.tensor]"),
        ("[paralel]\nworld_size = 2\n", "did you mean [parallel]?"),
        ("[parallel]\n[parralel.tensor]\nsize = 2\n", "did you mean [parallel]?"),
        ("[tool.oarlock.parallel]\nworld_size = 2\n", "no [parallel] table, only [tool.oarlock.parallel]"),
        ("[training]\nlr = 0.1\n", "no [parallel] table, only training"),
        ("[[parallel]]\nworld_size = 2\n", "parallel must be one table"),
        ("[parallel]\nworld_size = 2\nworld-size = 4\n", "is set again"),
        ("[parallel]\nworld_sise = 2\n", "did you mean parallel.world_size?"),
        ("[parallel]\n\nmode = ddp\n", "line 3: Invalid value in 'mode = ddp'; text needs quotes"),
        ("[parallel]\nmode = \u201cddp\u201d\n", "use straight quotes"),
        ("[parallel]\nactivation_checkpointing = True\n", "in lower case"),
        ('[parallel]\nmode = "ddp', "line 2: "),
        ("parallel:\n  mode: ddp\n", "not JSON or YAML"),
        ("```toml\n[parallel]\n```\n", "remove the Markdown fences"),
        (b"PK\x03\x04\x00\x00", "not a text file"),
    ],
)
def test_a_file_is_never_misread_in_silence(read, content, message):
    with pytest.raises(ConfigError, match=r"job\.toml: ") as caught:
        read(content)
    assert message in str(caught.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"cannot read the config file .*absent\.toml: No such file"):
        read_settings(tmp_path / "absent.toml")


HUGE = "x" * 3_000_000


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mode = " + "[" * 600 + "]" * 600, "nested too deeply; the limit is 200 levels"),
        ("mode = " + "{a = " * 600 + "1" + "}" * 600, "nested too deeply"),
        ("mode = " + "[" * 200 + "]" * 200, "[[[... is not valid"),
        ("a." * 2000 + "b = 1", "more than 1,000 parts"),
        ("[" + "'a' . " * 500_000 + "b]", "more than 1,000 parts"),
        ("[parallel" + ".a" * 900 + "]\n" + "a." * 900 + "b = 1", "more than 1,000 parts"),
        ("world_size = " + "9" * 5000, "more than 100 digits"),
        ("world_size = " + "9" * 101, "more than 100 digits"),
        ("world_size = 0x" + "f" * 5000, "more than 100 digits"),
        ("mode = 0x" + "f" * 5000, "too large to show"),
        (f"world_size = '{'9' * 5000}'", "is not valid"),
        (f"mode = '{HUGE}'", 'xxx... is not valid; give one of "single"'),
        (f"mode = {HUGE}", "text needs quotes"),
        (f"{HUGE} = 1", "unknown key parallel.xxx"),
        (f"[{HUGE}]\n[{HUGE}]", "line 3: Cannot declare"),
        (f"data.collective_node_address = '{HUGE}'", "1 to 1,000 printable characters"),
        (f"# {HUGE}\n" * 6, "larger than 16 MiB"),
        ("\r" * 1_000_000 + "mode = 1", "is not valid"),
        (r'"\u001b[2J\n" = 1', r"unknown key parallel.\x1b[2j;"),
        (r'mode = "\u009b2J\u202e"', r'"\x9b2J\u202e" is not valid'),
        ("mode = a\x1b[2J", r"a\x1b[2J"),
        (r'data.collective_node_address = "::1%\u001b[2J"', "printable characters"),
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_a_refusal_is_one_short_line_of_text(read, line, message):
    with pytest.raises(ConfigError) as caught:
        read(f"[parallel]\n{line}")
    assert message in str(caught.value)
    assert str(caught.value).isprintable() and len(str(caught.value)) < 700


def test_other_programs_tables_may_reach_the_limits(read):
    others = f"[other]\n{'a.' * 900}b = {'[' * 200}{']' * 200}\n"
    others += f"c = {'{a = ' * 200}1{'}' * 200}\nd = {[0.5] * 9000}"
    assert read(CLEAN + others) == SETTINGS
