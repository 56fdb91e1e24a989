"""The thread that writes a save in the background."""

import threading

import oarlock


def test_a_rank_that_cannot_start_a_thread_still_saves(tmp_path):
    def run(world):
        oarlock.save(tmp_path, {"step": 1}, wait=False)
        usual = threading.stack_size(1 << 50 if world.rank else 0)
        oarlock.save(tmp_path, {"step": 2}, wait=False)
        threading.stack_size(usual)
        oarlock.load(tmp_path, progress := {})
        return progress

    assert oarlock.spawn(run, 2, timeout=60) == [{"step": 2}] * 2
