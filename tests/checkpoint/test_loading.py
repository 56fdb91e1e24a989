"""Bad input: damaged files, other models, other versions."""

import errno
import fcntl
import json
import os
import resource
import shutil
import time
import warnings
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


def names(folder):
    return sorted(path.name[-1] for path in folder.iterdir())


@pytest.mark.filterwarnings("ignore:.*Using the older")
@pytest.mark.parametrize("remedy", ["removed", "all moved away", "restored"])
def test_a_checkpoint_is_not_taken_for_a_damaged_one_that_had_its_name(alone, tmp_path, remedy):
    folder = tmp_path / "run"
    save_numbers(folder, 1, 2)
    shutil.copytree(folder / "oarlock-000002", tmp_path / "backup")
    cut_short(folder / "oarlock-000002" / "rank-00000.bin")
    assert load_number(folder) == 1
    shutil.rmtree(folder if remedy == "all moved away" else folder / "oarlock-000002")
    if remedy == "restored":
        shutil.copytree(tmp_path / "backup", folder / "oarlock-000002")
    for number in (3, 4, 5):
        save_numbers(folder, number)
        assert load_number(folder) == number
        if number > 3 or remedy == "restored":
            assert load_number(min(folder.iterdir())) == number - 1


@pytest.mark.parametrize("name", ["manifest.json", "rank-00000.bin"])
def test_an_unreadable_checkpoint_is_passed_over_but_neither_counted_nor_deleted_early(alone, tmp_path, name):
    save_numbers(tmp_path, 1, 2)
    (tmp_path / "oarlock-000002" / name).unlink()
    (tmp_path / "oarlock-000002" / name).mkdir()  # File modes would not stop root.
    with pytest.warns(UserWarning, match=f"oarlock-000002/{name} cannot be read.*Using the older"):
        assert load_number(tmp_path) == 1
    save_numbers(tmp_path, 3)
    assert names(tmp_path) == ["1", "2", "3"]


@pytest.mark.filterwarnings("ignore:.*Using the older")
def test_no_flipped_bit_in_the_head_of_a_manifest_prevents_the_fall_back(alone, tmp_path):
    save_numbers(tmp_path, 1, 2)
    path = tmp_path / "oarlock-000002" / "manifest.json"
    text = path.read_bytes()
    for at in range(text.index(b"contents")):
        for bit in range(8) if text[at : at + 1].isdigit() else [0]:
            path.write_bytes(text[:at] + bytes([text[at] ^ 1 << bit]) + text[at + 1 :])
            assert load_number(tmp_path) in ((1,) if at <= text.index(b"1") else (1, 2))


def test_a_later_releases_format_is_refused_even_if_it_looks_like_ours(alone, tmp_path):
    save_numbers(tmp_path, 1, 2)
    path = tmp_path / "oarlock-000002" / "manifest.json"
    later = path.read_text().replace(f"oarlock {oarlock.__version__}", f"oarlock {oarlock.__version__}.1")
    path.write_text(later)
    assert load_number(tmp_path) == 2
    path.write_text(later.replace('"version":1', '"version":3'))
    with pytest.raises(CheckpointError, match=r"version 3.*upgrade"):
        load_number(tmp_path)


class Interrupting(Holder):
    """Calls `action` after `load` has verified the files, and before it reads them."""

    def __init__(self, action=list):
        self.state, self.action = None, action

    def state_dict(self):
        self.action()


def test_a_checkpoint_that_is_deleted_during_a_load_still_loads(alone, tmp_path):
    saved, loaded = Net(), Net()
    oarlock.save(tmp_path / "run", saved, Interrupting())
    oarlock.load(tmp_path / "run", loaded, Interrupting(lambda: shutil.rmtree(tmp_path / "run")))
    assert_identical(loaded.state_dict(), saved.state_dict())


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_save_leaves_the_checkpoint_that_is_being_read(alone, tmp_path, monkeypatch, has_locks):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "no locks here")

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", no_locks)
    saved, loaded = Net(), Net()
    oarlock.save(tmp_path, saved, Interrupting())
    oarlock.load(tmp_path, loaded, Interrupting(lambda: oarlock.save(tmp_path, Net(), keep=1)))
    assert_identical(loaded.state_dict(), saved.state_dict())
    assert names(tmp_path) == (["1", "2"] if has_locks else ["2"])
    oarlock.save(tmp_path, saved, keep=1)
    assert names(tmp_path) == ["3"]


@pytest.mark.ranks(2)
def test_every_load_beside_another_jobs_saves_gets_a_whole_checkpoint(world, tmp_path):
    def filled(number):
        return nn.ParameterList(torch.full([100], float(number)) for _ in range(8))

    warnings.simplefilter("error")
    world.close()
    oarlock.init(store=torch.distributed.HashStore(), rank=0, world_size=1)
    folder, done, seen = tmp_path / "run", tmp_path / "done", set()
    if world.rank == 0:
        number = 0
        while not done.exists():
            oarlock.save(folder, filled(number := number + 1), keep=1)
        return
    try:
        while not oarlock.load(folder, filled(0), missing_ok=True):
            time.sleep(0.01)
        while len(seen) < 100:
            module = filled(0)
            assert oarlock.load(folder, module, missing_ok=True)
            (number,) = torch.cat(list(module)).unique().tolist()
            assert number >= max(seen, default=1)
            seen.add(number)
    finally:
        done.touch()


def test_a_checkpoint_may_have_more_files_than_a_process_may_open(tmp_path, monkeypatch):
    def save(world):
        torch.manual_seed(0)
        oarlock.save(tmp_path, model := oarlock.parallelize(Net()), Interrupting())
        return model.full_state_dict()

    weights = oarlock.spawn(save, 3, config={"mode": "fsdp"}, timeout=120)[0]
    with oarlock.init():
        monkeypatch.setattr(resource, "getrlimit", lambda _: (4, 4))
        counts, module = [len(os.listdir("/dev/fd"))], Net()
        oarlock.load(tmp_path, module, Interrupting(lambda: counts.append(len(os.listdir("/dev/fd")))))
    assert counts[1] <= counts[0] + 2
    assert_identical(module.state_dict(), weights)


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
        ([1], "a list has no state_dict"),
        (Net().state_dict(), "pass the module or the optimizer itself"),
        (run.optimizer.state_dict(), "pass the module or the optimizer itself"),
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


def observed(channels, calibrate):
    observers = torch.ao.quantization
    module = nn.Sequential(
        nn.Linear(2, channels),
        observers.FakeQuantize(
            observers.MovingAveragePerChannelMinMaxObserver,
            qscheme=torch.per_channel_affine,
            ch_axis=1,
            eps=0.5 if calibrate else 0.25,
        ),
    )
    if calibrate:
        module(torch.randn(8, 2) * 1000)
    return module


class Queue(nn.Module):
    """Replaces its buffer in a hook, and keeps a count beside it."""

    def __init__(self, length):
        super().__init__()
        self.register_buffer("items", torch.rand(length))
        self.length = length
        self.register_load_state_dict_pre_hook(Queue.resize)

    def forward(self, x):
        return x

    def resize(self, state, prefix, *_):
        self.length = len(state[f"{prefix}items"])
        self.items = torch.empty(self.length)


@pytest.mark.parametrize("wrap", [lambda module: module, oarlock.parallelize], ids=["plain", "parallelized"])
def test_modules_that_resize_their_buffers_load(alone, tmp_path, wrap):
    saved, loaded = (nn.ModuleList([observed(3, n == 5), Queue(n)]) for n in (5, 0))
    oarlock.save(tmp_path, wrap(saved))
    oarlock.load(tmp_path, wrap(loaded))
    assert_identical(loaded.state_dict(), saved.state_dict())
    assert loaded[1].length == 5


def test_a_buffer_that_keeps_its_shape_is_refused_and_the_others_stay_as_they_were(alone, tmp_path):
    def make(n):
        return nn.ModuleList([observed(3, n == 5), Queue(n), nn.BatchNorm1d(n, affine=False)])

    oarlock.save(tmp_path, make(5))
    module = make(2)
    before, items = {key: value.clone() for key, value in module.state_dict().items()}, module[1].items
    with pytest.raises(
        CheckpointError, match=r"loaded:\n  2.running_mean has shape \[2\], and \[5\].*\n.*var.*$"
    ):
        oarlock.load(tmp_path, module)
    assert_identical(module.state_dict(), before)
    assert module[1].items is items and module[1].length == 2


@pytest.mark.parametrize(
    "config", [{"pipeline": {"stage_count": 2}}, {"mode": "fsdp"}], ids=["pipeline", "fsdp"]
)
def test_resized_buffers_load_under_a_layout_and_from_it(tmp_path, config):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), Queue(0)) for _ in range(2)))

    def check(world):
        model = oarlock.parallelize(make())
        oarlock.load(tmp_path / "one", model)
        oarlock.save(tmp_path / "two", model)

    saved, loaded = make(), make()
    for index, block in enumerate(saved):
        block[1].items = torch.rand(3 + index)
    with oarlock.init():
        oarlock.save(tmp_path / "one", saved)
    oarlock.spawn(check, 2, config=config, timeout=120)
    with oarlock.init():
        oarlock.load(tmp_path / "two", loaded)
    assert_identical(loaded.state_dict(), saved.state_dict())
