"""One call of a module, as its hooks see it, and what they changed."""

from typing import Any

import torch
from torch import Tensor

from farspan import _checks
from farspan.compat.nanovllm._modules import StandIn


class Call:
    """Runs hooks by PyTorch's rules, which PyTorch applies only around a `forward` of its own.

    The engine's tensors are float32, and hooks get copies in `dtype`.
    """

    def __init__(self, module: StandIn, dtype: torch.dtype, **inputs: Tensor | None) -> None:
        self._module, self._dtype, self._inputs = module, dtype, inputs
        self._args: tuple[Any, ...] = tuple(map(self.shown, inputs.values()))
        self._kwargs: dict[str, Any] = {}

    def shown(self, exact: Tensor | None) -> Tensor | None:
        if exact is None:
            return None
        dtype = self._dtype if exact.is_floating_point() else exact.dtype
        return exact.to(dtype, copy=True, memory_format=torch.contiguous_format)

    def enter(self) -> dict[str, Any]:
        """The arguments by name, as the pre-hooks leave them."""
        module = self._module
        for key, hook in tuple(module._forward_pre_hooks.items()):
            if key not in module._forward_pre_hooks_with_kwargs:
                if (args := hook(module, self._args)) is not None:
                    self._args = args if isinstance(args, tuple) else (args,)
            elif (both := hook(module, self._args, self._kwargs)) is not None:
                self._args, self._kwargs = self.pair("what a pre-hook returns", "(args, kwargs)", both)
        return self._arguments()

    def leave(self, output: object) -> Any:
        """The output as the forward hooks leave it."""
        module = self._module
        for key, hook in tuple(module._forward_hooks.items()):
            kwargs = [self._kwargs] if key in module._forward_hooks_with_kwargs else []
            if (replacement := hook(module, self._args, *kwargs, output)) is not None:
                output = replacement
        self._arguments()  # later layers would read positions that were changed in place
        return output

    def pair(self, name: str, expected: str, given: object) -> tuple[Any, Any]:
        if not isinstance(given, tuple | list) or len(given) != 2:
            _checks.refuse(self._describe(name), expected, given)
        return given[0], given[1]

    def merged(self, name: str, given: Any, exact: Tensor) -> Tensor:
        """`exact` with the values that hooks changed in its copy, or `exact` itself if there are none.

        The others keep all their bits, so a patch of one request's rows leaves the rest of the batch alone.
        """
        if not isinstance(given, Tensor) or not given.is_floating_point():
            _checks.refuse(self._describe(name), "a floating-point tensor", getattr(given, "dtype", given))
        if given.shape != exact.shape:
            _checks.refuse(self._describe(name), f"of shape {tuple(exact.shape)}", tuple(given.shape))
        given, shown = given.detach().cpu(), exact.to(self._dtype)
        same = (given == shown) | (given.isnan() & shown.isnan())
        return exact if same.all() else torch.where(same, exact, given.float())

    def _arguments(self) -> dict[str, Any]:
        names = list(self._inputs)
        if len(self._args) > len(names) or set(self._kwargs) != set(names[len(self._args) :]):
            raise ValueError(
                f"{self._module.path} takes ({', '.join(names)}), but its hooks left {len(self._args)} by "
                f"position and {sorted(self._kwargs)} by name"
            )
        arguments = dict(zip(names, self._args, strict=False)) | self._kwargs
        if (positions := self._inputs.get("positions")) is not None:
            given = arguments["positions"]
            if not isinstance(given, Tensor) or not torch.equal(given.cpu(), positions):
                raise ValueError(
                    f"a hook of {self._module.path} changed positions, which the engine fixes for the whole "
                    "step; rotate q and k in a pre-hook of self_attn.attn instead"
                )
        return arguments

    def _describe(self, name: str) -> str:
        return f"{self._module.path}: {name}"
