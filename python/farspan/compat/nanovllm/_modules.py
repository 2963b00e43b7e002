"""nano-vllm's tree of modules. They hold hooks and sizes, but no weights: the engine computes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

from torch import nn
from torch.utils.hooks import RemovableHandle

_USE_HOOKS = "use forward hooks on a layer, its self_attn or self_attn.attn, or llm.hook on one of llm.taps()"
# nano-vllm's modules compute with these members, which ours lack. Setting one would change nothing.
_ABSENT_MEMBERS = {
    *("embed_tokens", "norm", "lm_head", "compute_logits"),
    *("input_layernorm", "post_attention_layernorm", "mlp"),
    *("qkv_proj", "o_proj", "q_norm", "k_norm", "rotary_emb", "k_cache", "v_cache"),
}


def _refuse_change(what: str) -> NoReturn:
    raise NotImplementedError(f"{what} cannot be changed, since the engine computes the model; {_USE_HOOKS}")


class _Handle(RemovableHandle):  # type: ignore[misc]
    def __init__(self, handle: RemovableHandle, on_removal: Callable[[], None]) -> None:
        self.__dict__.update(vars(handle))
        self._on_removal = on_removal

    def remove(self) -> None:
        super().remove()
        self._on_removal()


class StandIn(nn.Module):  # type: ignore[misc]
    """A module whose hooks are called with the engine's values.

    `on_change` is called when one is added or removed. If there is an `obstacle`, hooks are refused with it.
    """

    def __init__(
        self, path: str, on_change: Callable[[], None], obstacle: str = "", /, **members: object
    ) -> None:
        super().__init__()
        self.path, self._on_change, self._obstacle = path, on_change, obstacle
        self.training = False
        for name, member in members.items():
            setattr(self, name, member)
        self._fixed = {"forward", *members, *_ABSENT_MEMBERS}

    def __setattr__(self, name: str, value: Any) -> None:
        self._require_free(name)
        super().__setattr__(name, value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._require_free(name)
        super().add_module(name, module)

    def load_state_dict(self, *arguments: object, **options: object) -> NoReturn:
        _refuse_change(f"the weights of {self.path}")

    def _require_free(self, name: str) -> None:
        if name in vars(self).get("_fixed", ()):
            _refuse_change(f"{self.path}.{name}")

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            path = vars(self).get("path")
            raise AttributeError(f"{path} has no {name} in Farspan; {_USE_HOOKS}") from None

    def forward(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"{self.path} cannot be called by itself; use llm.generate or llm.logits")

    @property
    def is_hooked(self) -> bool:
        return bool(self._forward_pre_hooks or self._forward_hooks)

    def register_forward_pre_hook(self, hook: Callable[..., Any], **options: bool) -> RemovableHandle:
        return self._announce(super().register_forward_pre_hook(hook, **options))

    def register_forward_hook(self, hook: Callable[..., Any], **options: bool) -> RemovableHandle:
        if options.get("always_call"):
            raise NotImplementedError("always_call is not supported: an exception ends the step at once")
        return self._announce(super().register_forward_hook(hook, **options))

    def _announce(self, handle: RemovableHandle) -> RemovableHandle:
        try:
            if self._obstacle:
                raise NotImplementedError(f"{self.path} takes no hooks: {self._obstacle}")
            self._on_change()
        except BaseException:
            handle.remove()
            raise
        return _Handle(handle, self._on_change)


class Layers(nn.ModuleList):  # type: ignore[misc]
    def __init__(self, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        super().extend(layers)

    def _refuse(self, *arguments: object) -> NoReturn:
        _refuse_change("the list of layers")

    __setitem__ = __delitem__ = append = extend = insert = _refuse


def build_model(
    info: Mapping[str, Any], settings: Mapping[str, Any], has_qkv: bool, on_change: Callable[[], None]
) -> StandIn:
    """`info` is the engine's, and `settings` are those of config.json."""

    def lacks(what: str) -> str:
        return f"{info['model_type']} has no {what}; use llm.hook on one of llm.taps()"

    no_qkv = "" if has_qkv else lacks("keys and values for each head of each layer")
    no_stream = lacks("single residual stream") if info["model_type"] == "deepseek_v4" else ""
    attn_sizes, self_attn_sizes = _sizes(info["heads"], settings) if has_qkv else ({}, {})

    def layer(path: str) -> StandIn:
        attn = StandIn(f"{path}.self_attn.attn", on_change, no_qkv, **attn_sizes)
        self_attn = StandIn(f"{path}.self_attn", on_change, no_stream, attn=attn, **self_attn_sizes)
        return StandIn(path, on_change, no_stream, self_attn=self_attn)

    layers = Layers(layer(f"model.layers.{index}") for index in range(info["layers"]))
    decoder = StandIn("model", on_change, _USE_HOOKS, layers=layers.eval())
    return StandIn("model_runner.model", on_change, _USE_HOOKS, model=decoder)


def _sizes(heads: int, settings: Mapping[str, Any]) -> tuple[dict[str, float], dict[str, float]]:
    """The attributes of `attn`, and those of `self_attn`."""
    kv_heads = settings.get("num_key_value_heads") or heads
    width = settings.get("head_dim") or settings["hidden_size"] // heads
    shared = {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": width}
    return {**shared, "scale": width**-0.5}, {
        **shared,
        "scaling": width**-0.5,
        "total_num_heads": heads,
        "total_num_kv_heads": kv_heads,
        "q_size": heads * width,
        "kv_size": kv_heads * width,
    }
