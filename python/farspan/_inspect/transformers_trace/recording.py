"""Runs a model of transformers once, and watches its layers."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from numpy.typing import NDArray

from farspan._inspect.transformers_trace.stages import STAGES, WATCHED_FUNCTIONS, Call, LayerRecord, Tensor

Arrays = dict[str, NDArray[Any]]


def record_taps(model: Any, tokens: Sequence[int], taps: Sequence[str], start_position: int) -> Arrays:
    """The taps, and the `rows.NAME` of those with a row for each group. The model keeps its hooks."""
    recorder = _Recorder(model, taps, len(tokens))
    # Positions are shifted here and not through position_ids, which V4's compressors do not read.
    for name, module in model.named_modules():
        if name.endswith("rotary_emb"):
            module.forward = _shifted(module.forward, start_position)

    source = sys.modules[type(model).__module__]
    with contextlib.ExitStack() as patches, torch.inference_mode():
        for name in WATCHED_FUNCTIONS & vars(source).keys():
            watched = partial(recorder.call, name, getattr(source, name))
            patches.enter_context(mock.patch.object(source, name, watched))
        if "logits" in taps:
            recorder.keep("logits", model(torch.tensor([tokens]), use_cache=False).logits[0])
        else:
            model.model(torch.tensor([tokens]), use_cache=False)
    return recorder.arrays


def _shifted(forward: Callable[..., Any], start_position: int) -> Callable[..., Any]:
    def shifted(x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        return forward(x, position_ids + start_position, *args, **kwargs)

    return shifted


class _Recorder:
    """Holds all that passes through one layer, and picks the taps from that when the layer ends."""

    def __init__(self, model: Any, taps: Sequence[str], tokens: int) -> None:
        self.arrays: Arrays = {}
        self._stages = STAGES[model.config.model_type]
        self._taps = taps
        self._new_record = partial(LayerRecord, model.config, tokens)
        self._record = self._new_record()
        self._running: list[str] = []  # the innermost module is last
        for index, layer in enumerate(model.model.layers):
            for name, module in layer.named_modules():
                module.register_forward_pre_hook(partial(self._enter, name))
                module.register_forward_hook(partial(self._leave, name))
            layer.register_forward_hook(partial(self._finish_layer, f"layers.{index}."))

    def call(self, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        self._record.calls.setdefault(self._running[-1], []).append(
            Call(name, function, args, kwargs, result)
        )
        return result

    def keep(self, name: str, value: Tensor) -> None:
        self.arrays[name] = (value.float() if value.is_floating_point() else value.int()).contiguous().numpy()

    def _enter(self, name: str, module: Any, args: tuple[Any, ...]) -> None:
        self._running.append(name)
        self._record.modules[name], self._record.inputs[name] = module, args

    def _leave(self, name: str, module: Any, args: tuple[Any, ...], output: Any) -> None:
        self._running.pop()
        self._record.outputs[name] = output

    def _finish_layer(self, prefix: str, *_: Any) -> None:
        record, self._record = self._record, self._new_record()
        values = self._stages(record)
        for tap in self._taps:
            if not tap.startswith(prefix):
                continue
            value = values[tap.removeprefix(prefix)]
            if len(value) == record.tokens:
                self.keep(tap, value)
            elif len(value):
                self.keep(tap, value)
                self.keep(f"rows.{tap}", torch.arange(record.ratio - 1, record.tokens, record.ratio))
