"""From the engine's taps to the calls of nano-vllm's modules.

There a layer takes and returns the stream in two parts: the last MLP's output, and the residual that it has
yet to be added to. Here they are `out - final_out` and `final_out`, and `self_attn` gives
`final_out - x_input`.
"""

import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

import farspan
from farspan._inspect.hook_arrays import Positions
from farspan.compat.nanovllm._call import Call
from farspan.compat.nanovllm._modules import StandIn, build_model
from farspan.compat.nanovllm.utils.context import Context, context_of, within

_Parts = tuple[Tensor, Tensor]


class Bridge:
    """Keeps an engine hook on a layer for just as long as a torch hook needs it.

    `is_decoding` says whether a request generated the token that it has at a position.
    """

    def __init__(
        self,
        llm: farspan.LLM,
        settings: Mapping[str, Any],
        dtype: torch.dtype,
        is_decoding: Callable[[int, int], bool],
    ) -> None:
        self._llm: farspan.LLM = weakref.proxy(llm)  # so that dropping the LLM frees its weights at once
        self._dtype, self._is_decoding = dtype, is_decoding
        info = llm.info()
        self._heads: int = info["heads"]
        has_qkv = "layers.0.v" in llm.taps() and "layers.0.gate" not in llm.taps()
        self._stages = ["x_input", "x_normed", *(["qkv", "attn_out"] if has_qkv else []), "final_out", "out"]
        self.model = build_model(info, settings, has_qkv, self._update)
        self._layers: list[StandIn] = list(self.model.model.layers)
        self._lock = threading.Lock()
        self._handles: dict[int, farspan.HookHandle] = {}
        # This state belongs to the step under way. The engine runs one step at a time.
        self._context = Context()
        self._passes: dict[int, _LayerPass] = {}
        self._residuals: dict[int, Tensor] = {}  # by the layer that is yet to read it

    def _is_needed(self, index: int) -> bool:
        # The next layer's arguments include this one's residual.
        modules = [*self._layers[index].modules(), *self._layers[index + 1 : index + 2]]
        return any(module.is_hooked for module in modules)

    def _update(self) -> None:
        with self._lock:
            for index in range(len(self._layers)):
                if not self._is_needed(index):
                    self._release(index)
                elif index not in self._handles:
                    taps = [f"layers.{index}.{stage}" for stage in self._stages]
                    self._handles[index] = self._llm.hook(taps, self._show)

    def _release(self, index: int) -> None:
        if handle := self._handles.pop(index, None):
            handle.remove()
            self._passes.pop(index, None)
            self._residuals.pop(index, None)

    def _show(self, name: str, array: NDArray[Any], positions: Positions) -> Tensor | None:
        _, number, stage = name.split(".")
        index = int(number)
        if stage == "x_input":
            self._begin(index, positions)
        if (layer_pass := self._passes.get(index)) is None:
            return None  # another thread has removed the last hook
        value = torch.from_numpy(array)
        with torch.no_grad(), within(self._context):
            result = getattr(layer_pass, stage)(value)
        if stage == "out":
            self._end(index, layer_pass)
        return None if result is value else result

    def _begin(self, index: int, positions: Positions) -> None:
        at, requests = torch.from_numpy(positions).long(), torch.from_numpy(positions.requests)
        decoding = all(map(self._is_decoding, positions.requests.tolist(), positions.tolist()))
        self._context = context_of(at, requests, is_prefill=not decoding)
        self._passes[index] = _LayerPass(
            self._layers[index], self._dtype, self._heads, at, index == 0, self._residuals.pop(index, None)
        )

    def _end(self, index: int, layer_pass: "_LayerPass") -> None:
        self._passes.pop(index, None)
        if index + 1 in self._handles:
            self._residuals[index + 1] = layer_pass.residual
        if not self._is_needed(index):  # a script has emptied the dicts of hooks itself
            self._update()


class _LayerPass:
    """One layer in one step. Each tap has a method, which returns the value to go on with."""

    def __init__(
        self,
        layer: StandIn,
        dtype: torch.dtype,
        heads: int,
        positions: Tensor,
        is_first: bool,
        residual: Tensor | None,
    ) -> None:
        self._layer, self._dtype, self._heads, self._positions = layer, dtype, heads, positions
        self._is_first = is_first
        self.residual = residual  # [T, D]: the one that came in, and then the latest
        self._layer_call: Call | None = None
        self._self_attn_call: Call | None = None
        self._attn_call: Call | None = None

    def x_input(self, x: Tensor) -> Tensor:
        # The residual is unknown to a hook that was added during this step.
        if self._layer.is_hooked and (self._is_first or self.residual is not None):
            residual = torch.zeros_like(x) if self._is_first else self.residual
            hidden = x - residual
            self._layer_call = call = self._call(
                self._layer, positions=self._positions, hidden_states=hidden, residual=self.residual
            )
            given = call.enter()
            parts = _merged_parts(call, (given["hidden_states"], given["residual"]), (hidden, residual))
            x = _sum(x, (hidden, residual), parts)
        self.residual = x
        return x

    def x_normed(self, x: Tensor) -> Tensor:
        if not (self_attn := self._layer.self_attn).is_hooked:
            return x
        self._self_attn_call = call = self._call(self_attn, positions=self._positions, hidden_states=x)
        return call.merged("hidden_states", call.enter()["hidden_states"], x)

    def qkv(self, qkv: Tensor) -> Tensor:
        if not (attn := self._layer.self_attn.attn).is_hooked:
            return qkv
        kv_heads = (qkv.shape[1] - self._heads) // 2
        exact = dict(zip("qkv", qkv.split([self._heads, kv_heads, kv_heads], dim=1), strict=True))
        self._attn_call = call = self._call(attn, **exact)
        given = call.enter()
        merged = {name: call.merged(name, given[name], exact[name]) for name in exact}
        return qkv if all(merged[name] is exact[name] for name in exact) else torch.cat([*merged.values()], 1)

    def attn_out(self, out: Tensor) -> Tensor:
        if (call := self._attn_call) is None:
            return out
        given = call.leave(call.shown(out.unflatten(1, (self._heads, -1))))
        if isinstance(given, Tensor) and given.ndim > 2:
            given = given.flatten(1)  # as nano-vllm does with any shape
        return call.merged("the output, flattened,", given, out)

    def final_out(self, x: Tensor) -> Tensor:
        if (call := self._self_attn_call) is not None:
            output = x - self.residual
            merged = call.merged("the output", call.leave(call.shown(output)), output)
            x = _sum(x, (output, self.residual), (merged, self.residual))
        self.residual = x
        return x

    def out(self, x: Tensor) -> Tensor:
        if (call := self._layer_call) is None:
            return x
        exact = (x - self.residual, self.residual)
        given = call.leave(tuple(map(call.shown, exact)))
        parts = _merged_parts(call, call.pair("the output", "(hidden_states, residual)", given), exact)
        self.residual = parts[1]
        return _sum(x, exact, parts)

    def _call(self, module: StandIn, **inputs: Tensor | None) -> Call:
        return Call(module, self._dtype, **inputs)


def _merged_parts(call: Call, given: tuple[Any, Any], exact: _Parts) -> _Parts:
    """A residual of None adds nothing."""
    residual = torch.zeros_like(exact[1]) if given[1] is None else given[1]
    return call.merged("hidden_states", given[0], exact[0]), call.merged("residual", residual, exact[1])


def _sum(total: Tensor, before: _Parts, after: _Parts) -> Tensor:
    """`total` is the sum of `before`. Adding again would round, so that is done only where a part changed."""
    if after[0] is before[0] and after[1] is before[1]:
        return total
    return torch.where((after[0] == before[0]) & (after[1] == before[1]), total, after[0] + after[1])
