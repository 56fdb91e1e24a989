import copy
import dataclasses
import json
import pickle

import pytest

from oarlock import ConfigError, ParallelConfig
from oarlock.config import load_config


def test_each_source_overrides_the_one_before_key_by_key(tmp_path):
    path = tmp_path / "job.toml"
    path.write_text('[parallel]\nmode = "fsdp"\nmicrobatches = 2\nworld_size = 2\n')
    environ = {"OARLOCK_CONFIG": str(path), "OARLOCK_CONFIG_FLAGS": '{"world_size": 8}'}
    config = load_config({"microbatches": 4, "world_size": 4}, environ)
    assert (config.precision, config.mode, config.microbatches, config.world_size) == ("fp32", "fsdp", 4, 8)


def test_every_form_of_a_config_means_the_same(tmp_path):
    path = tmp_path / "job.toml"
    path.write_text("[parallel.tensor]\nsize = 2\n")
    config = load_config(path, {})
    assert config.settings() == {"tensor.size": 2}
    forms = [str(path), config, {"tensor": {"size": 2}}, {"parallel": {"tensor": {"size": 2}}}]
    assert [load_config(form, {}) for form in forms] == [config] * 4


def test_damaged_flags_are_refused():
    with pytest.raises(ConfigError, match="OARLOCK_CONFIG_FLAGS='--tp 2' is not"):
        load_config(None, {"OARLOCK_CONFIG_FLAGS": "--tp 2"})


def test_a_mapping_that_holds_itself_is_refused():
    table = {}
    table["data"] = table
    with pytest.raises(ConfigError, match="more than 1,000 parts"):
        load_config(table, {})


def test_a_default_that_is_given_overrides_the_file(tmp_path):
    path = tmp_path / "job.toml"
    path.write_text(
        '[parallel]\nprecision = "bf16"\nmicrobatches = 4\nactivation_checkpointing = true\n'
        'pipeline = {schedule = "gpipe", virtual_stages_per_rank = 2}'
    )
    environ = {"OARLOCK_CONFIG": str(path)}
    given = ParallelConfig(precision="fp32", activation_checkpointing=False, pipeline={"schedule": "1f1b"})
    copies = [pickle.loads(pickle.dumps(given)), copy.deepcopy(given), dataclasses.replace(given, mode="ddp")]
    # As `spawn` and the local bridge hand a config to their ranks.
    flags = {"OARLOCK_CONFIG_FLAGS": json.dumps(load_config(given, {}).settings())}
    for config in [*(load_config(c, environ) for c in (given, *copies)), load_config(None, environ | flags)]:
        assert (config.precision, config.activation_checkpointing) == ("fp32", False)
        assert (config.pipeline.schedule, config.pipeline.virtual_stages_per_rank) == ("1f1b", 2)
        assert config.microbatches == 4
    assert (
        ParallelConfig(precision="fp32")
        == ParallelConfig()
        == ParallelConfig(**dataclasses.asdict(ParallelConfig()))
    )
