from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock.launch.output.lines import Lines


def fed(*chunks):
    lines = Lines(b"> ")
    return b"".join(map(lines.feed, [*filter(None, chunks), b""]))


def test_each_drawing_of_a_bar_is_a_line_in_a_file():
    assert fed(b"\r10%", b"\r20%", b"\ndos\r", b"\nlast") == b"> 10%\n> 20%\n> dos\r\n> last\n"


def test_a_long_run_of_returns_is_one_return():
    assert fed(b"a", *[b"\r" * 65_536] * 200, b"b") == b"> a\n> b\n"


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("ab\r\n", max_size=4).map(str.encode), max_size=8))
def test_the_result_does_not_depend_on_how_the_bytes_arrive(chunks):
    whole = b"".join(chunks)
    assert fed(*chunks) == fed(whole)
    assert fed(whole).translate(None, b"> \r\n") == whole.translate(None, b"\r\n")
