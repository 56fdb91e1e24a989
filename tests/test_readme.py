"""The README's script runs as it stands."""

import re
import subprocess
import sys
from pathlib import Path

README = Path(__file__).parents[1] / "README.md"


def test_the_script_gives_the_same_losses_alone_and_split(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(re.search(r"```python\n(.*?)```", README.read_text(), re.DOTALL)[1])

    def losses(name, *launcher):
        (folder := tmp_path / name).mkdir()
        command = [sys.executable, *launcher, script]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=110, check=True)
        return re.findall(r"step \d+ loss .*", done.stdout)

    alone = losses("alone")
    assert len(alone) == 4
    assert losses("split", "-m", "oarlock", "run", "--pp", "2", "--tp", "2") == alone
