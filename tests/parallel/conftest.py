import pytest
import torch

MODELS = ("llama", "qwen3", "gpt2", "bert", "vit", "t5", "mixtral")


@pytest.fixture(autouse=True)
def preloaded(monkeypatch):
    """One warm server for all these tests, so that no rank spends seconds on imports."""
    modules = [
        "oarlock.parallel.model",
        "peft",
        *(f"transformers.models.{name}.modeling_{name}" for name in MODELS),
    ]
    monkeypatch.setenv("OARLOCK_PRELOAD", ",".join(modules))
    # On tensors this small, threads only wait for each other.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
