"""Check a LoRA adapter against the loaded model, and speak of it in the family's own names.

vLLM looks only at the last part of each name. It serves an adapter that matches no layer as the
base model, and it finds a wrong shape only when a step uses the adapter.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import safe_open
from vllm.distributed import get_tp_group
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path

from vllm_dllm.scheduler.side_channel import ADAPTER_REFUSAL

_PEFT_PREFIX = "base_model.model."
_EMBEDDING_AND_HEAD = ("model.embed_tokens", "model.word_embeddings", "lm_head")

Shapes = dict[str, tuple[int, ...]]


def adapter_fault(name: str, path: str, manager: Any) -> str | None:
    """Why vLLM's LoRAModelManager cannot apply this adapter as it was trained, or None."""
    folder = Path(get_adapter_absolute_path(path))
    if not (folder / "adapter_config.json").is_file():
        return str(LoRAAdapterNotFoundError(name, path))  # the server answers 404 to these words
    try:
        PEFTHelper.from_local_dir(str(folder), None).validate_legal(manager.lora_config)
    except (OSError, ValueError, TypeError, AttributeError) as error:
        return f"{ADAPTER_REFUSAL}adapter_config.json: {error}"
    try:
        _check_layers(_read_shapes(folder), manager)
    except Exception as error:  # each format's reader has its own kinds, for a damaged file
        return f"{ADAPTER_REFUSAL}{error}"
    return None


def load_adapters(runner: Any, req_ids: Iterable[str]) -> dict[str, str]:
    """Load the adapters of a pass's requests. Returns the reason for each request that cannot run.

    vLLM would read an evicted adapter's folder in the middle of the pass, where an error ends the
    engine. `runner` is vLLM's model runner.
    """
    loader, by_request = runner.lora_manager, runner.lora_state.lora_requests
    users: dict[LoRARequest, list[str]] = defaultdict(list)
    for req_id in req_ids:
        if lora := by_request.get(req_id):
            users[lora].append(req_id)
    loaded, failed = loader.list_adapters(), dict[str, str]()
    # Those in memory come first. That marks them as used, so loading another cannot evict them.
    for lora in sorted(users, key=lambda lora: lora.lora_int_id not in loaded):
        own = [by_request[req_id] for req_id in users[lora]]
        reloading = next((each for each in own if each.load_inplace), None)
        if lora.lora_int_id in loaded and not reloading:
            loader.add_adapter(lora)
            continue
        runner.adapters.note_loading(lora)
        if fault := _load(loader, reloading or lora):
            failed |= dict.fromkeys(users[lora], fault)
        elif reloading:  # clear the flag, or vLLM would read the folder again in every pass
            once = msgspec.structs.replace(reloading, load_inplace=False)
            by_request |= dict.fromkeys(users[lora], once)
    return failed


def _load(loader: Any, lora: LoRARequest) -> str | None:
    """Returns the fault, if any. If one tensor-parallel rank fails, none keeps the adapter."""
    manager = loader._adapter_manager

    def check() -> str | None:
        is_on_disk = type(lora) is LoRARequest  # a subclass brings its own tensors
        return adapter_fault(lora.lora_name, lora.lora_path, manager) if is_on_disk else None

    def read() -> None:
        if len(manager) == manager.capacity:  # vLLM would make room only after a good read
            manager.remove_oldest_adapter()
        loader.add_adapter(lora)

    if fault := _fault_on_any_rank(check):
        return fault
    loader.remove_adapter(lora.lora_int_id)
    if fault := _fault_on_any_rank(read):
        loader.remove_adapter(lora.lora_int_id)
    return fault


def _fault_on_any_rank(attempt: Callable[[], str | None]) -> str | None:
    try:
        fault = attempt()
    except Exception as error:  # the folder can change at any moment
        fault = f"{ADAPTER_REFUSAL}{error}"
    if (group := get_tp_group()).world_size == 1:
        return fault
    faults: list[str | None] = [None] * group.world_size
    torch.distributed.all_gather_object(faults, fault, group.cpu_group)
    return next(filter(None, faults), None)


def _read_shapes(folder: Path) -> Shapes:
    if (file := folder / "adapter_model.safetensors").is_file():
        with safe_open(file, framework="pt") as tensors:
            return {key: tuple(tensors.get_slice(key).get_shape()) for key in tensors.keys()}  # noqa: SIM118
    for file in (folder / "adapter_model.bin", folder / "adapter_model.pt"):
        if file.is_file():
            pickled = torch.load(file, map_location="meta", weights_only=True)
            return {key: tuple(tensor.shape) for key, tensor in pickled.items()}
    raise ValueError("its folder has no adapter_model.safetensors.")


def _check_layers(shapes: Shapes, manager: Any) -> None:
    model = manager.model
    factors: dict[str, Shapes] = defaultdict(dict)  # by the layer, as the adapter names it
    for key, shape in shapes.items():
        layer, _, factor = key.removeprefix(_PEFT_PREFIX).partition(".lora_")
        factors[layer][factor] = shape
    # PEFT saves a copy of the base weight beside an adapted embedding.
    in_vllm = {
        layer: model.backbone_name(layer).removesuffix(".base_layer")
        for layer in factors
        if not layer.endswith(".base_layer.weight")
    }
    if outer := [layer for layer, name in in_vllm.items() if name in _EMBEDDING_AND_HEAD]:
        raise ValueError(
            f"it targets {' and '.join(outer)}, and a diffusion model takes no adapter on its "
            f"embedding or its output head. Train with exclude_modules={outer}, or merge the "
            "adapter into the weights."
        )
    served = _served_layers(manager)
    matched = [layer for layer, name in in_vllm.items() if name in served]
    strays = [layer for layer in in_vllm if in_vllm[layer] not in served]
    # With --lora-target-modules, the operator has chosen to leave some layers out.
    if not matched or (strays and manager.lora_config.target_modules is None):
        examples = ", ".join(model.published_name(name) for name in list(served)[:2])
        found = f", such as {strays[0]}" if strays else ""
        raise ValueError(
            f"{len(strays)} of its {len(in_vllm)} layers match none that takes an adapter{found}. "
            f"This model's layers have names such as {examples}."
        )
    for layer in matched:
        weight = model.checkpoint_shapes.get(f"{model.published_name(in_vllm[layer])}.weight")
        _check_factors(layer, factors[layer], weight)


def _served_layers(manager: Any) -> dict[str, None]:
    """The layers that take an adapter, as an ordered set. An adapter names each part of a layer
    that vLLM has fused."""
    names: list[str] = []
    for name in manager.modules:
        names += manager.packed_modules.get(name, [name])
        if name.endswith(".experts"):  # PEFT can also save all the experts as one
            names.append(name)
    return dict.fromkeys(names)


def _check_factors(layer: str, factors: Shapes, weight: tuple[int, ...] | None) -> None:
    """`weight` is the layer's shape. It is None for a quantised layer, and for all the experts
    saved as one."""
    if factors.keys() != {"A.weight", "B.weight"}:
        raise ValueError(f"{layer} must have one lora_A.weight and one lora_B.weight.")
    down, up = factors["A.weight"], factors["B.weight"]
    if weight and (up[:1] + down[1:] != weight or up[1:] != down[:1]):
        raise ValueError(
            f"{layer} has lora_B of shape {list(up)} and lora_A of {list(down)}, and this model's "
            f"layer is {list(weight)}. It may have been trained on another model."
        )
