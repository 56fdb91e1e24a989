import pytest
import torch
from safetensors.torch import load_file
from support.training import Holder, Net, assert_identical

import oarlock
from oarlock.cli.main import main


@pytest.mark.heavy
def test_a_model_trained_under_pipeline_and_fsdp_loads_with_from_pretrained(tmp_path, monkeypatch):
    monkeypatch.setenv("OARLOCK_PRELOAD", "oarlock.checkpoint,transformers.models.llama.modeling_llama")
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=31,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
    )

    def train(world):
        model = oarlock.parallelize(LlamaForCausalLM(config))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        model.forward_backward(lambda m, tokens: m(tokens, labels=tokens).loss, torch.arange(10).view(2, 5))
        optimizer.step()
        oarlock.save(tmp_path / "checkpoints", model, optimizer)
        return model.full_state_dict()

    weights = oarlock.spawn(train, 4, config={"mode": "fsdp", "pipeline": {"stage_count": 2}}, timeout=150)[0]
    assert main(["export", str(tmp_path / "checkpoints"), str(tmp_path / "hub" / "model.safetensors")]) == 0

    config.save_pretrained(tmp_path / "hub")
    loaded = LlamaForCausalLM.from_pretrained(tmp_path / "hub")
    assert_identical(loaded.state_dict(), weights)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


def test_the_file_has_the_modules_own_keys_and_damage_is_told(tmp_path, capsys):
    first, second = Net(), Net(width=3)
    with oarlock.init():
        oarlock.save(tmp_path, first, second)
        oarlock.save(tmp_path, Net(), Net())
    (tmp_path / "oarlock-000002" / "rank-00000.bin").write_bytes(b"")
    out = tmp_path / "out.safetensors"

    for flags, module in [([], first), (["--model", "2"], second)]:
        assert main(["export", str(tmp_path), str(out), *flags]) == 0
        assert_identical(load_file(out), module.state_dict())

    assert out.stat().st_mode == (tmp_path / "oarlock-000001" / "manifest.json").stat().st_mode
    printed = capsys.readouterr()
    assert "oarlock-000002/rank-00000.bin has 0 bytes" in printed.err
    assert "exporting" in printed.err
    assert "oarlock-000001" in printed.out


@pytest.mark.parametrize(
    ("source", "out", "message"),
    [
        ("absent", "out.safetensors", "there is no checkpoint in"),
        ("holder", "out.safetensors", "has no model, only: Holder"),
        ("net", "file/out.safetensors", "cannot write"),
    ],
)
def test_a_failure_is_one_line(tmp_path, capsys, source, out, message):
    with oarlock.init():
        oarlock.save(tmp_path / "holder", Holder())
        oarlock.save(tmp_path / "net", Net())
    (tmp_path / "file").touch()
    assert main(["export", str(tmp_path / source), str(tmp_path / out)]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_a_folder_is_no_output(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["export", str(tmp_path), str(tmp_path)])
    assert "is a folder; name a file" in capsys.readouterr().err
