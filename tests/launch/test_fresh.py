import pytest
from support.launching import write

from oarlock.launch.fresh import sets_import_time_variables
from oarlock.launch.rank.script import Script


@pytest.mark.parametrize(
    ("source", "needs_fresh"),
    [
        ("import os\nos.environ['OMP_NUM_THREADS'] = '4'\nimport torch", True),
        ("from os import environ\nenviron.setdefault('TORCH_LOGS', 'all')\nimport torch", True),
        ("import os\nos.environ.update(MKL_NUM_THREADS='2')\nimport transformers", True),
        ("import os\nos.environ |= {'CUDA_VISIBLE_DEVICES': '1'}\nimport torch", True),
        ("import os\nfor name in names:\n    os.environ[name] = '1'\nimport torch", True),
        ("import os\ndel os.environ['OMP_NUM_THREADS']\nimport torch", True),
        ("import dotenv\ndotenv.load_dotenv()\nimport torch", True),
        ("def main():\n    import torch\nimport os\nos.putenv('OMP_NUM_THREADS', '2')\nmain()", True),
        ("import package.threads\nimport torch", True),
        ("from package import relay\nimport torch", True),
        ("import os, torch\nos.environ['TORCHINDUCTOR_MAX_AUTOTUNE'] = '1'", True),
        ("import os, torch\nos.environ['OMP_NUM_THREADS'] = '4'", False),
        ("import torch\nimport package.threads", False),
        ("import os\nos.environ['TOKENIZERS_PARALLELISM'] = 'false'\nimport torch", False),
        (
            "import os\nprint(os.environ['OMP_NUM_THREADS'], os.environ.get('TORCH_LOGS'))\nimport torch",
            False,
        ),
        ("def broken(:", False),
    ],
)
@pytest.mark.parametrize(
    "script", [Script("train.py"), Script("train", is_module=True)], ids=["file", "module"]
)
def test_which_scripts_need_a_fresh_interpreter(tmp_path, monkeypatch, script, source, needs_fresh):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "train.py", source)
    write(tmp_path / "package/threads.py", "import os\nos.environ['OMP_NUM_THREADS'] = '4'")
    write(tmp_path / "package/relay.py", "from . import threads, relay")
    assert sets_import_time_variables(script) == needs_fresh
