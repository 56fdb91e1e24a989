"""The examples that need more than a mean loss follow one process under every layout."""

import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
LAUNCHERS = [
    pytest.param("-n 2", marks=pytest.mark.heavy),
    pytest.param("-n 2 --fsdp", marks=pytest.mark.heavy),
    pytest.param("--tp 2", marks=pytest.mark.heavy),
    pytest.param("--pp 2 --set microbatches=2", marks=pytest.mark.heavy),
]


@cache
def run(launcher, example, *arguments):
    launch = ["-m", "oarlock", "run", *launcher.split()] if launcher else []
    command = [sys.executable, *launch, EXAMPLES / example, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", done.stdout)]
    return losses, re.findall(r"(?:sample|held out): .*", done.stdout)


def assert_follows_one_process(launcher, *command):
    (expected, results), (losses, ours) = run("", *command), run(launcher, *command)
    assert expected[-1] < expected[0] - 0.02 and results
    assert losses == pytest.approx(expected, abs=3e-4) and ours == results


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_contrastive(launcher):
    assert_follows_one_process(launcher, "contrastive.py", "--epochs", 1, "--batch-size", 100)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    import torch
    from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=384, initializer_range=0.2, pad_token_id=0, **sizes)
    config.tokenizer_class = "ByT5Tokenizer"
    folder = tmp_path_factory.mktemp("base")
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    ByT5Tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_dpo(launcher, base):
    flags = ["--model", base, "--epochs", 1, "--batch-size", 21, "--every", 2, "--lr", 0.005]
    assert_follows_one_process(launcher, "dpo.py", *flags)
