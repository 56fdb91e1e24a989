"""Loading part of a state: under a new head, from safetensors, after new groups, and over a frozen base."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.training import Holder, Net, assert_identical, loss_fn
from torch import nn

import oarlock
from oarlock import CheckpointError
from oarlock.cli.main import main
from oarlock.system import progress

PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
LAYOUTS = {
    "pipeline": (2, {"pipeline": {"stage_count": 2}}),
    "fsdp and tensor": (4, {"mode": "fsdp", "tensor": {"size": 2}}),
    "single": (1, {}),
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS)


def under(layout, fn, *args):
    size, config = LAYOUTS[layout]
    return oarlock.spawn(fn, size, *args, config=config, timeout=120)[0]


def net(seed, classes=None):
    torch.manual_seed(seed)
    module = Net(depth=2)
    if classes:
        module.head = nn.Linear(7, classes)
    return module


def parallel(module):
    return oarlock.parallelize(module, tensor_plan=PLAN)


def step(model, optimizer):
    model.forward_backward(loss_fn, torch.arange(4))
    optimizer.step()
    optimizer.zero_grad()


def warnings_of(load, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load(*args, **options)
    return "\n".join(str(warning.message) for warning in caught)


@every_layout
def test_a_backbone_loads_under_a_new_head_and_what_was_left_is_said(tmp_path, layout):
    with oarlock.init():
        old = net(0, classes=12)
        old.extra = nn.Linear(1, 1, bias=False)
        optimizer = torch.optim.AdamW(old.parameters(), lr=0.25)
        step(oarlock.parallelize(old), optimizer)
        oarlock.save(tmp_path, old, optimizer)

    def load(world):
        module = net(1, classes=13)
        module.blocks[1].norm = nn.LayerNorm(7)
        model, notes = parallel(module), Holder("mine")
        optimizer = torch.optim.AdamW(model.parameters())
        said = warnings_of(oarlock.load, tmp_path, model, optimizer, notes, strict=False)
        for name, parameter in model.named_parameters():
            is_fresh = name.startswith(("head", "unused", "blocks.1.norm", "blocks.1.up.bias"))
            assert (parameter in optimizer.state) != is_fresh, name
        assert (optimizer.param_groups[0]["lr"], notes.state) == (0.25, "mine")
        weights = model.full_state_dict()
        step(model, optimizer)
        return said, weights

    said, weights = under(layout, load)
    for line in (
        "head.weight has shape [13, 7], and [12, 7]",
        "blocks.1.norm.bias is not in the checkpoint",
        "extra.weight is only in the checkpoint",
        "in the Holder:\n  it is not in the checkpoint",
    ):
        assert line in said
    fresh = net(1, classes=13).state_dict()
    for key in fresh:
        assert_identical(weights[key], (fresh if key.startswith("head") else old.state_dict())[key])


def test_a_model_with_no_key_in_common_is_refused_even_so(alone, tmp_path):
    oarlock.save(tmp_path, net(0))
    with pytest.raises(
        CheckpointError, match=r"differs in every key: it has 0\.blocks.*checkpoint has blocks"
    ):
        oarlock.load(tmp_path, nn.Sequential(net(0)), strict=False)


@every_layout
def test_safetensors_load_in_every_form(tmp_path, layout):
    weights = {key: value.clone() for key, value in net(0).state_dict().items()}
    once = {key: value.bfloat16() for key, value in weights.items() if key != "embed.weight"}
    (tmp_path / "sharded").mkdir()
    files = {key: f"part-{index % 3}.safetensors" for index, key in enumerate(once)}
    for name in {*files.values(), "stray.safetensors"}:
        save_file({key: once[key] for key in once if files[key] == name}, tmp_path / "sharded" / name)
    (tmp_path / "sharded" / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    save_file(weights, tmp_path / "model.safetensors", metadata={"format": "pt"})

    def load(world):
        results = []
        for seed, path in enumerate([tmp_path / "model.safetensors", tmp_path, tmp_path / "sharded"], 1):
            model = parallel(net(seed))
            before = torch.get_rng_state()
            assert oarlock.load(path, model)
            assert torch.equal(torch.get_rng_state(), before)
            results.append(model.full_state_dict())
        return results

    rounded = {key: value.bfloat16().float() for key, value in weights.items()}
    assert_identical(under(layout, load), [weights, weights, rounded])


def test_checkpoints_come_before_safetensors_in_their_folder(alone, tmp_path):
    exported, saved, module = (nn.Linear(2, 2) for _ in range(3))
    save_file(exported.state_dict(), tmp_path / "model.safetensors")
    assert oarlock.load(tmp_path, module, missing_ok=True) is False
    oarlock.save(tmp_path, saved)
    oarlock.load(tmp_path, module)
    assert_identical(module.state_dict(), saved.state_dict())


def test_bad_safetensors_are_refused(alone, tmp_path):
    module = nn.Linear(2, 2)
    for name in "ab":
        save_file(module.state_dict(), tmp_path / f"{name}.safetensors")

    def refused(path, message, *others):
        with pytest.raises(CheckpointError, match=message):
            oarlock.load(path, module, *others)

    refused(tmp_path, "a.safetensors and b.safetensors both have .*; name one")
    refused(
        tmp_path / "a.safetensors", "it has no optimizer, only: model", torch.optim.SGD(module.parameters())
    )
    (tmp_path / "a.safetensors").write_bytes((tmp_path / "b.safetensors").read_bytes()[:-1])
    refused(tmp_path / "a.safetensors", "a.safetensors is cut short")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"bias": "../b.safetensors"}}')
    refused(tmp_path, "names ../b.safetensors, which is not in that folder")


def staged(seed, groups):
    """The optimizer starts with the head, and takes on the blocks one group at a time."""
    model = parallel(net(seed))
    named = list(model.named_parameters())
    first = [(name, p) for name, p in named if not name.startswith("blocks") or "down.bias" in name]
    optimizer = torch.optim.AdamW(first, lr=0.1)
    for block in range(groups - 1):
        later = {n: p for n, p in named if n.startswith(f"blocks.{block}") and "down.bias" not in n}
        optimizer.add_param_group({"params": [*later.values()], "param_names": [*later], "lr": 0.02})
    return model, optimizer


@every_layout
def test_an_optimizer_gets_the_groups_that_were_added_before_the_save(tmp_path, layout):
    with oarlock.init():
        model, optimizer = staged(0, groups=3)
        step(model, optimizer)
        oarlock.save(tmp_path, model, optimizer)
        step(model, optimizer)
        expected = model.full_state_dict()

    def resume(world):
        model, optimizer = staged(1, groups=1)
        said = warnings_of(oarlock.load, tmp_path, model, optimizer)
        assert [group["lr"] for group in optimizer.param_groups] == [0.1, 0.02, 0.02]
        for block, group in enumerate(optimizer.param_groups[1:]):
            assert all(name.startswith(f"blocks.{block}") for name in group["param_names"])
        step(model, optimizer)
        return said, model.full_state_dict()

    said, weights = under(layout, resume)
    assert "now has 3" in said
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)


def test_a_new_group_starts_afresh_and_a_frozen_one_is_refused(alone, tmp_path):
    saved = staged(0, groups=2)
    step(*saved)
    oarlock.save(tmp_path, *saved)
    model, optimizer = staged(1, groups=3)
    with pytest.warns(UserWarning, match="group 2 is not in the checkpoint, and starts afresh"):
        oarlock.load(tmp_path, model, optimizer)
    assert_identical(optimizer.state_dict()["state"], saved[1].state_dict()["state"])

    model, optimizer = staged(1, groups=1)
    dict(model.named_parameters())["blocks.0.up.weight"].requires_grad_(False)
    with pytest.raises(CheckpointError, match=r"blocks\.0\.up\.weight is frozen.*unfreeze it before load"):
        oarlock.load(tmp_path, model, optimizer)
    assert len(optimizer.param_groups) == 1


def with_frozen_base(adapter_seed):
    module = net(0).requires_grad_(False)
    torch.manual_seed(adapter_seed)
    for block in module.blocks:
        nn.init.normal_(block.down.bias.requires_grad_())
    return module


@every_layout
def test_trainable_parameters_alone_load_over_the_same_base_and_no_other(tmp_path, layout):
    def save(world):
        model = parallel(with_frozen_base(1))
        step(model, optimizer := torch.optim.AdamW(model.parameters()))
        return oarlock.save(tmp_path, model, optimizer, trainable_only=True), model.full_state_dict()

    checkpoint, weights = under(layout, save)
    stored = json.loads((checkpoint / "manifest.json").read_text())["contents"]["tensors"]
    assert {name.split("#")[0] for name in stored if name.startswith("model/")} == {
        "model/blocks.0.down.bias",
        "model/blocks.1.down.bias",
        "model/scale",
    }

    def load(world):
        for change in (
            lambda w: w[3, 5].nextafter_(w[3, 5] + 1),
            lambda w: w.copy_(w.flip(0)),
            torch.Tensor.neg_,
        ):
            other = with_frozen_base(2)
            change(other.blocks[1].up.weight)
            with pytest.raises(CheckpointError, match=r"loaded:\n  blocks\.1\.up\.weight was frozen[^\n]*$"):
                oarlock.load(tmp_path, parallel(other))
        model = parallel(with_frozen_base(2))
        oarlock.load(tmp_path, model, torch.optim.AdamW(model.parameters()))
        return model.full_state_dict()

    assert_identical(under("pipeline" if layout == "single" else "single", load), weights)


def test_the_checksum_of_a_frozen_parameter_is_part_of_the_format(alone, tmp_path):
    def module(dtype):
        values = torch.arange(600_000).remainder(200).view(-1, 3, 100).to(dtype)
        return nn.ParameterList([nn.Parameter(values, requires_grad=False)])

    checkpoint = oarlock.save(tmp_path, module(torch.bfloat16), trainable_only=True)
    assert '{"type":"frozen","checksum":"83e0d3566ae7d11d"}' in (checkpoint / "manifest.json").read_text()
    assert oarlock.load(tmp_path, module(torch.float32))


def test_what_was_trained_and_then_frozen_is_saved_and_an_export_says_what_it_lacks(alone, tmp_path, capsys):
    module = with_frozen_base(1)
    step(oarlock.parallelize(module), optimizer := torch.optim.AdamW(module.parameters()))
    oarlock.save(tmp_path, module.requires_grad_(False), optimizer, trainable_only=True)
    assert main(["export", str(tmp_path), str(tmp_path / "out.safetensors")]) == 0
    assert set(load_file(tmp_path / "out.safetensors")) == {
        "blocks.0.down.bias",
        "blocks.1.down.bias",
        "scale",
    }
    assert "11 frozen tensors are absent" in capsys.readouterr().err


def test_only_a_long_load_shows_progress_and_only_on_rank_0(tmp_path, capsys):
    def load(world):
        module = nn.Linear(1000, 1000)
        oarlock.save(tmp_path, oarlock.parallelize(module))
        progress._SECONDS = 1000
        oarlock.load(tmp_path, module)
        progress._SECONDS = 0
        oarlock.load(tmp_path, module)

    oarlock.spawn(load, 2, timeout=60)
    said = capsys.readouterr().err
    assert f"verifying {tmp_path}/oarlock-000001: 1 of 4 MB on rank 0" in said
    assert said.count(": 1 of 4 MB") == 1
    assert f"loading {tmp_path}/oarlock-000001: 4 of 4 MB on rank 0" in said
