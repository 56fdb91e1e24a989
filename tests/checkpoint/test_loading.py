"""Bad input: damaged files, other models, other versions."""

import json
import shutil
import zlib
from pathlib import Path

import pytest
import torch
from support.training import Holder, Net, Run, assert_identical
from torch import nn

import oarlock
from oarlock import CheckpointError


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-1])


def save_numbers(path, *numbers):
    for number in numbers:
        oarlock.save(path, Holder(number))


def load_number(path, **options):
    holder = Holder()
    oarlock.load(path, holder, **options)
    return holder.state


def test_a_missing_checkpoint_is_an_error_unless_it_may_be(alone, tmp_path):
    (tmp_path / "oarlock-000001.partial").mkdir()
    for path in (tmp_path, tmp_path / "absent"):
        assert oarlock.load(path, Holder(), missing_ok=True) is False
        with pytest.raises(CheckpointError, match="there is no checkpoint in"):
            load_number(path)
    (tmp_path / "model.pt").touch()
    with pytest.raises(CheckpointError, match="Not a directory"):
        load_number(tmp_path / "model.pt", missing_ok=True)


def test_one_checkpoint_can_be_named_also_after_it_was_copied_away(alone, tmp_path):
    save_numbers(tmp_path, 1, 2)
    shutil.copytree(tmp_path / "oarlock-000001", tmp_path / "best")
    assert [load_number(tmp_path / name) for name in ("", "oarlock-000001", "best")] == [2, 1, 1]
    with pytest.raises(CheckpointError, match="save to the folder that holds it"):
        save_numbers(tmp_path / "best", 3)


@pytest.mark.parametrize("name", ["manifest.json", "rank-00000.bin"])
@pytest.mark.parametrize("damage", [flip_a_bit, cut_short, Path.unlink])
def test_damage_is_named_and_the_previous_checkpoint_is_used(alone, tmp_path, name, damage):
    save_numbers(tmp_path, 1, 2)
    damage(tmp_path / "oarlock-000002" / name)
    with pytest.warns(UserWarning, match=f"oarlock-000002/{name}.*Using the older .*oarlock-000001"):
        assert load_number(tmp_path) == 1

    damage(tmp_path / "oarlock-000001" / name)
    with pytest.raises(CheckpointError, match=f"oarlock-000002/{name}.*oarlock-000001/{name}"):
        load_number(tmp_path, missing_ok=True)


@pytest.mark.filterwarnings("ignore:.*Using the older")
def test_damage_that_one_rank_finds_sends_all_back_and_does_not_count_as_kept(tmp_path):
    def check(world):
        save_numbers(tmp_path, 1, 2)
        if world.rank == 1:
            flip_a_bit(tmp_path / "oarlock-000002" / "rank-00001.bin")
        assert load_number(tmp_path) == 1
        save_numbers(tmp_path, 3)

    oarlock.spawn(check, 2, timeout=120)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["oarlock-000001", "oarlock-000003"]


def test_a_newer_version_is_refused_and_not_passed_over(alone, tmp_path):
    save_numbers(tmp_path, 1, 2)
    (tmp_path / "oarlock-000002" / "manifest.json").write_text('{"version": 2, "written_by": "oarlock 9"}')
    with pytest.raises(CheckpointError, match=r"version 2, from oarlock 9.*upgrade"):
        load_number(tmp_path, missing_ok=True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"type":"dtype"', '"type":"eval"', "unknown type 'eval'"),
        ('"text":"float32"', '"text":"load"', "no dtype 'load'"),
        ('"file":"rank-00000.bin"', '"file":"../notes"', "no file of a checkpoint"),
    ],
)
def test_a_manifest_can_name_no_code_and_no_other_file(alone, tmp_path, old, new, message):
    oarlock.save(tmp_path, Holder(torch.float32))
    path = tmp_path / "oarlock-000001" / "manifest.json"
    contents = json.dumps(json.loads(path.read_text())["contents"], separators=(",", ":")).replace(old, new)
    checksum = zlib.crc32(contents.encode())
    path.write_text(f'{{"version":1,"written_by":"","crc32":{checksum},"contents":{contents}}}')
    with pytest.raises(CheckpointError, match=message):
        load_number(tmp_path)


def test_another_model_is_described_on_every_stage_and_nothing_is_overwritten(tmp_path):
    def check(world):
        Run(depth=3).train(1).save(tmp_path)
        for net, lines in [
            ({"depth": 4}, ["blocks.3.up.weight is not in the checkpoint"]),
            ({"depth": 2}, ["blocks.2.down.bias is only in the checkpoint"]),
            (
                {"depth": 3, "width": 5},
                ["blocks.0.up.weight has shape [12, 5], and [12, 7]", "blocks.2.up.weight"],
            ),
        ]:
            run = Run(seed=1, **net)
            before = [parameter.clone() for parameter in run.model.parameters()]
            with pytest.raises(CheckpointError, match="the model differs") as caught:
                run.load(tmp_path)
            assert all(line in str(caught.value) for line in lines), caught.value
            assert_identical(list(run.model.parameters()), before)
            assert (run.batches.step, len(run.optimizer.state)) == (0, 0)

    oarlock.spawn(check, 2, config={"pipeline": {"stage_count": 2}}, timeout=120)


def test_other_objects_are_refused_before_the_model_is_overwritten(alone, tmp_path):
    Run().train(1).save(tmp_path)
    run = Run(seed=1)
    before = {key: value.clone() for key, value in run.model.full_state_dict().items()}
    parameters = list(run.model.parameters())
    for other, message in [
        (torch.optim.SGD(parameters), "it is SGD, and was AdamW"),
        (torch.optim.AdamW(parameters), "are in one group, and were not"),
        (torch.optim.AdamW(parameters[:1]), "blocks.0.up.weight is only in the checkpoint"),
        (oarlock.Batches(range(23), 6), "samples was 22 and is now 23"),
        (Holder(), "it has no Holder, only: model, optimizer, MultiStepLR, batches"),
        ({"step": 1}, "a dict has no state_dict"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            oarlock.load(tmp_path, run.model, other)
    with pytest.raises(CheckpointError, match="pass the model too"):
        oarlock.load(tmp_path, run.optimizer)
    assert_identical(run.model.full_state_dict(), before)


def test_two_weights_do_not_load_into_one(alone, tmp_path):
    untied = Net()
    untied.head.weight = nn.Parameter(torch.rand(11, 7))
    oarlock.save(tmp_path, untied)
    with pytest.raises(CheckpointError, match=r"head\.weight is tied to embed\.weight"):
        oarlock.load(tmp_path, Net())
