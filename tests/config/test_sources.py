import pytest

from oarlock import ConfigError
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
