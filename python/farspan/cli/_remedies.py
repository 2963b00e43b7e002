"""Works out all the flags that a prompt needs, for the length, the memory and the disk together."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from farspan._sizes import format_size, parse_size
from farspan.cli._extension import Keywords, Plan, clashing_keys, extend, find_extension, plan_for

_MEBIBYTE = 2**20


@dataclass
class Remedy:
    causes: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)  # to go after the command's own, which they replace
    remarks: list[str] = field(default_factory=list)
    without: list[str] = field(default_factory=list)  # the keys of --hf-overrides that are in the way
    outgrows_doc: bool = False  # --doc would refuse the flags, since it was read with a shorter context.

    def instruction(self) -> str:
        without = f"take {' and '.join(self.without)} out of --hf-overrides and " if self.without else ""
        return f"{without}add {' '.join(self.flags)}"


def find_remedy(
    path: Path, given: Keywords, *, least: int, wanted: int, capacity: int | None = None
) -> Remedy:
    """The changes to the `given` flags that make room for `wanted` tokens.

    If the length allows `least`, it is not extended. `capacity` is that of the KV cache, once it is known.
    """
    remedy = Remedy()
    keywords = {name: value for name, value in given.items() if name != "context"}
    present = extend(path, keywords, given["context"])[0] if "context" in given else keywords
    length = plan_for(path, present, None)["max_model_len"]
    if least <= length:
        keywords, wanted = present, min(wanted, length)
    else:
        keywords = _lengthen(remedy, path, keywords, length, wanted)
    if capacity is None or wanted > capacity:
        _make_room(remedy, path, keywords, wanted, capacity)
    return remedy


def _lengthen(
    remedy: Remedy, path: Path, keywords: dict[str, Any], length: int, wanted: int
) -> dict[str, Any]:
    is_limited = keywords.get("max_model_len") is not None
    remedy.causes.append(f"{'--max-model-len' if is_limited else 'the context'} is {length:,}")
    if extension := find_extension(path, keywords, wanted):
        overrides = keywords.get("hf_overrides") or {}
        remedy.without = clashing_keys(overrides, extension)
        keywords = keywords | {"hf_overrides": _without(overrides, remedy.without)}
    keywords, extension = extend(path, keywords | {"max_model_len": wanted if is_limited else None}, wanted)
    if extension:
        remedy.flags += ["--context", _count(wanted)]
        remedy.remarks.append(extension.describe())
    if is_limited:
        remedy.flags += ["--max-model-len", _count(wanted)]
    return keywords


def _make_room(remedy: Remedy, path: Path, keywords: Keywords, wanted: int, capacity: int | None) -> None:
    plan = plan_for(path, keywords, wanted)
    if "kv_dir" in keywords:
        _make_room_on_disk(remedy, plan, keywords, capacity)
        return
    if capacity is None and plan["kv_memory_needed"] <= plan["cache_budget"] and plan["cache_fits"]:
        return
    remedy.causes.append(
        f"the KV cache holds {plan['kv_capacity_tokens'] if capacity is None else capacity:,}"
    )
    if plan["cache_on_gpu"]:
        remedy.flags.append("--enable-cpu-offload")
        plan = plan_for(path, {**keywords, "enable_cpu_offload": True}, wanted)
    needed = plan["kv_memory_needed"]
    # Weights that are read from their files make do with the memory that is left.
    if plan["both_fit"] or (needed < plan["available_memory"] // 2 and not _crowds_out_weights(plan)):
        remedy.flags += ["--kv-memory", _size(needed)]
        return
    remedy.flags += ["--kv-dir", "DIR"]
    remedy.remarks.append(f"DIR is a folder with {format_size(plan['kv_disk_needed'] * 5 // 4)} free")
    _keep_minimum(remedy, plan, keywords)


def _crowds_out_weights(plan: Plan) -> bool:
    return bool(plan["device"] == "cpu" and plan["weights_fit"] and not plan["both_fit"])


def _make_room_on_disk(remedy: Remedy, plan: Plan, keywords: Keywords, capacity: int | None) -> None:
    needed, room, cap = plan["kv_disk_needed"], disk_room(keywords["kv_dir"]), disk_cap(keywords)
    if needed > room:
        remedy.causes.append(f"the disk of --kv-dir has room for {format_size(room)}")
        remedy.flags += ["--kv-dir", "DIR"]
        remedy.remarks.append(f"DIR is a folder with {format_size(needed)} free")
    elif needed > cap:
        remedy.causes.append(f"--kv-disk is {format_size(cap)}")
    if needed > cap:
        remedy.flags += ["--kv-disk", _size(needed)]
    if capacity is None:
        _keep_minimum(remedy, plan, keywords)


def _keep_minimum(remedy: Remedy, plan: Plan, keywords: Keywords) -> None:
    if "kv_memory" in keywords and plan["cache_budget"] < plan["min_kv_memory"]:
        remedy.flags += ["--kv-memory", _size(plan["min_kv_memory"])]


def disk_room(kv_dir: str) -> int:
    """The free space, and what the folder has taken already. It need not exist."""
    folder = Path(kv_dir).expanduser().absolute() / "farspan-kv"
    existing = next(path for path in (folder, *folder.parents) if os.path.isdir(path))
    taken = 0
    for entry in os.scandir(folder) if existing == folder else ():
        try:
            taken += entry.stat().st_size
        except FileNotFoundError:  # Another engine has evicted it.
            continue
    return shutil.disk_usage(existing).free + taken


def disk_cap(keywords: Keywords) -> int:
    """The most that the engine will keep in its kv_dir."""
    room, given = disk_room(keywords["kv_dir"]), keywords.get("kv_disk", "auto")
    return room // 5 * 4 if str(given).strip().lower() == "auto" else parse_size("kv_disk", given)


def _without(overrides: dict[str, Any], keys: list[str]) -> dict[str, Any]:
    return {
        key: _without(value, keys) if key == "text_config" and value else value
        for key, value in overrides.items()
        if key not in keys
    }


def _count(tokens: int) -> str:
    return str(tokens) if tokens % 1024 else f"{tokens // 1024}K"


def _size(size: int) -> str:
    return f"{-(-size // _MEBIBYTE)}MiB"
