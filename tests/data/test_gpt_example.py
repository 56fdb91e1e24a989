import gzip
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

GPT = Path(__file__).parents[2] / "examples" / "gpt.py"


def test_gpt_follows_links_once_and_refuses_what_is_not_text(tmp_path):
    list_shards = runpy.run_path(GPT)["list_shards"]
    corpus, books = tmp_path / "corpus", tmp_path / "books"
    for path in (corpus / "a.txt", books / "b.txt", corpus / "saved" / "1" / "rank.pt", corpus / ".hidden"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("text" if path.suffix == ".txt" else "\0")
    for link, target in [(corpus / "books", books), (corpus / "twice", books), (books / "loop", corpus)]:
        link.symlink_to(target)
    assert list_shards(corpus, corpus / "saved") == [[Path("a.txt"), Path("books/b.txt")]]

    for content in (gzip.compress(b"text"), "text".encode("utf-16")):
        (books / "c").write_bytes(content)
        with pytest.raises(SystemExit, match="books/c is compressed, binary or UTF-16"):
            list_shards(corpus, corpus / "saved")
    books.rename(tmp_path / "gone")
    with pytest.raises(SystemExit, match="books is a link that leads nowhere"):
        list_shards(corpus, corpus / "saved")


@pytest.mark.heavy
def test_gpt_pretrains_from_a_folder_and_resumes_on_2_3_and_4_ranks(tmp_path):
    def losses(steps, *launcher):
        resume = ["--checkpoint", tmp_path / "checkpoints"] if launcher else []
        launch = ["-m", "oarlock", "run", *launcher] if launcher else []
        flags = ["--text", tmp_path, "--every", "1", "--batch-size", "5", "--steps", str(steps), *resume]
        done = subprocess.run(
            [sys.executable, *launch, GPT, *flags], capture_output=True, text=True, timeout=170
        )
        assert done.returncode == 0, done.stderr
        return [float(loss) for loss in re.findall(r"step +\d+ loss ([\d.]+)", done.stdout)]

    for index, lines in enumerate([900, 0, 1, 2000, 40, 1100, 3]):
        (tmp_path / f"{index}.txt").write_text("".join(f"line {n} of file {index}\n" for n in range(lines)))
    expected = losses(9)
    assert expected[-1] < expected[0] - 1
    resumed = losses(3, "-n", "2") + losses(6, "-n", "3") + losses(9, "-n", "4", "--pp", "2")
    assert resumed == pytest.approx(expected, abs=2e-4)
