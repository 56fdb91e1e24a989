"""What only the live module can tell about its folder: the configs, and which tensor goes under which key."""

import copy
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from oarlock._torch_compat.modules import uncompiled, uncompiled_key
from oarlock.errors import CheckpointError

WEIGHTS = "model.safetensors"
ADAPTER = "adapter_model.safetensors"


class Description(msgspec.Struct, omit_defaults=True):
    """Checkpoints store this, so that they can be exported without the module."""

    configs: dict[str, str] = {}
    """The text of each file that goes beside the weights."""
    keys: dict[str, dict[str, str]] = {}
    """For each file of weights, before it is sharded: the module's key for each of its own."""
    converted: bool = False
    """Whether transformers renames or fuses this model's keys when it loads them."""
    architecture: str | None = None
    """The model's class, if it is one of transformers' own."""
    warnings: list[str] = []
    problem: str | None = None
    """Why there can be no folder."""


def describe(
    module: nn.Module, shapes: Mapping[str, tuple[torch.Size, torch.dtype]], aliases: Mapping[str, str]
) -> Description | None:
    """None for a module of neither transformers nor peft. Every rank calls it, since peft may communicate."""
    module = uncompiled(module)
    is_transformer = _is_instance(module, "transformers.modeling_utils", "PreTrainedModel")
    has_adapters = is_transformer and getattr(module, "peft_config", None)
    try:
        if has_adapters or _is_instance(module, "peft.peft_model", "PeftModel"):
            return _adapters(module, shapes)
        return _transformer(module, [*shapes], aliases) if is_transformer else None
    except CheckpointError as error:
        return Description(problem=str(error))
    except Exception as error:
        # A config that cannot be written must not cost the user a checkpoint.
        return Description(problem=f"its config cannot be written: {type(error).__name__}: {error}")


def weights_alone(keys: list[str], aliases: Mapping[str, str]) -> Description:
    return Description(keys={WEIGHTS: {key: key for key in keys if key not in aliases}})


def _transformer(model: Any, keys: list[str], aliases: Mapping[str, str]) -> Description:
    from transformers.dynamic_module_utils import custom_object_save

    kind, config = _class_of(model), copy.deepcopy(model.config)
    config.architectures = [kind.__name__]
    with TemporaryDirectory() as folder:
        if model.is_remote_code():
            custom_object_save(kind.__new__(kind), folder, config=config)
        config.save_pretrained(folder)
        if model.can_generate():
            # Its save_pretrained refuses settings that many published models have.
            generation = copy.deepcopy(model.generation_config)
            generation.compile_config = None
            generation.to_json_file(Path(folder, "generation_config.json"))
        configs = _texts(Path(folder))
    # from_pretrained ties only what the config says. What was tied by hand needs each of its keys.
    tied = model.get_expanded_tied_weights_keys(all_submodels=True)
    tied = {uncompiled_key(key): uncompiled_key(source) for key, source in tied.items()}
    restored = {
        key for key, to in tied.items() if to not in tied and aliases.get(key, key) == aliases.get(to, to)
    }
    return Description(
        configs,
        {WEIGHTS: {key: key for key in keys if key not in restored}},
        converted=_is_converted(model),
        architecture=kind.__name__ if kind.__module__.startswith("transformers.models.") else None,
    )


def _is_converted(model: Any) -> bool:
    from transformers import PreTrainedModel
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    names = {name for part in parts for name in (_class_of(part).__name__, part.config.model_type)}
    return any(map(get_checkpoint_conversion_mapping, names))


def _adapters(model: Any, shapes: Mapping[str, tuple[torch.Size, torch.dtype]]) -> Description:
    """peft picks the tensors and names them. It is given empty ones, which we know again by identity."""
    from peft import PeftModel, get_peft_model_state_dict

    is_wrapped = isinstance(model, PeftModel)
    base = model.get_base_model() if is_wrapped else model
    prefix = "" if is_wrapped else "base_model.model."
    empty = {key: torch.empty(shape, dtype=dtype, device="meta") for key, (shape, dtype) in shapes.items()}
    key_of = {id(tensor): key for key, tensor in empty.items()}
    result = Description()
    for name, original in model.peft_config.items():
        config = copy.deepcopy(original)
        config.inference_mode = True
        config.base_model_name_or_path = config.base_model_name_or_path or vars(base).get("name_or_path")
        picked: dict[str, Tensor] = {}
        if not config.is_prompt_learning:
            resized = _is_resized(base, config.base_model_name_or_path)
            picked = get_peft_model_state_dict(model, dict(empty), name, save_embedding_layers=resized)
        if not picked or any(id(tensor) not in key_of for tensor in picked.values()):
            raise CheckpointError(
                f"peft computes what it saves for a {type(config).__name__}; load a checkpoint in one "
                "process, and call the peft model's own save_pretrained"
            )
        subfolder = (
            "" if name == "default" or (not is_wrapped and len(model.peft_config) == 1) else f"{name}/"
        )
        result.keys[subfolder + ADAPTER] = {prefix + key: key_of[id(each)] for key, each in picked.items()}
        kind = _class_of(base)
        auto_mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        with TemporaryDirectory() as folder:
            config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else auto_mapping)
            result.configs |= {subfolder + file: text for file, text in _texts(Path(folder)).items()}
    if lost := _trained_outside(model, {key for keys in result.keys.values() for key in keys.values()}):
        result.warnings.append(
            f"{len(lost)} trainable parameters, such as {lost[0]}, are in no adapter and are left out; "
            "name their modules in modules_to_save"
        )
    return result


def _trained_outside(model: nn.Module, saved: set[str]) -> list[str]:
    named = [(uncompiled_key(key), each) for key, each in model.named_parameters(remove_duplicate=False)]
    covered = {id(parameter) for key, parameter in named if key in saved}
    return [key for key, parameter in named if parameter.requires_grad and id(parameter) not in covered]


def _is_resized(base: Any, name: str | None) -> bool:
    """Then the adapter must bring the embeddings. peft would ask the Hub, at every checkpoint."""
    with suppress(AttributeError, OSError):
        published = type(base.config).from_pretrained(name, local_files_only=True) if name else base.config
        return bool(published.get_text_config().vocab_size != base.config.get_text_config().vocab_size)
    return False


def _texts(folder: Path) -> dict[str, str]:
    return {file.name: file.read_text("utf-8") for file in sorted(folder.iterdir()) if file.is_file()}


def _class_of(module: nn.Module) -> Any:
    return next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule))


def _is_instance(module: nn.Module, library: str, name: str) -> bool:
    """Without importing the library, which is optional and slow to import."""
    return library in sys.modules and isinstance(module, getattr(sys.modules[library], name))
