"""Writes the task's `Model`: a subclass of the user's class, so that the `state_dict` keys are theirs."""

import re
import textwrap
from collections import Counter
from typing import Any

from torch import nn

from kernelagent.models.capturing import caches
from kernelagent.models.capturing.adapters import injections, without_adapters
from kernelagent.models.capturing.construction import Arguments, recover_with_attached
from kernelagent.models.capturing.likeness import weights
from kernelagent.models.capturing.recording import Seen
from kernelagent.models.capturing.spelling import Speller, listed
from kernelagent.models.examples import Function
from kernelagent.sandbox.harness.values import leaves


class ModelClass:
    def __init__(
        self, module: nn.Module, parents: list[nn.Module], given: dict[str, Any], call: Seen, speller: Speller
    ) -> None:
        """`given` are the constructor's arguments that the user knows."""
        self._module, self._call = module, call
        is_function = isinstance(module, Function)
        self._base = speller.spell(nn.Module if is_function else type(module))
        self._callee = speller.spell(module.forward) if is_function else "super().forward"
        adapters, bare = injections(module, speller), without_adapters(module)
        arguments, attached = (Arguments({}, {}), []) if is_function else recover_with_attached(bare, parents, given)
        values = arguments.positional | arguments.keywords
        spelt = {name: speller.spell(value) for name, value in values.items()}
        # Modules are made in the constructor, where a candidate can make others.
        self._passed = {name: spelt[name] for name, value in values.items() if not _holds_modules(value)}
        spelt |= {name: name for name in self._passed}
        items = [text if name in arguments.positional else f"{name}={text}" for name, text in spelt.items()]
        self._init = [listed("super().__init__(", items, ")")]
        self._init += [f"{_attribute(path)} = {speller.spell(bare.get_submodule(path))}" for path in attached]
        self._init += adapters
        if call.cache:
            speller.define(caches.STATIC if call.has_static_cache else caches.DYNAMIC)

    def source(self) -> str:
        methods = [function("__init__", ["self", *self._passed], self._init)]
        names, count, cache = list(self._call.arguments), self._call.positional, self._call.cache
        handed = listed(f"{self._callee}(", [*names[:count], *(f"{n}={n}" for n in names[count:])], ")")
        if self._call.has_static_cache:
            body = [f"{cache} = StaticCacheLayer({cache})", f"return {handed}"]
        elif cache:
            body = [f"{cache} = DynamicCacheLayer({cache})", f"output = {handed}", f"return output, {cache}.tensors"]
        else:
            body = [f"return {handed}"] if names[count:] or isinstance(self._module, Function) else []
        methods += [function("forward", ["self", *names], body)] if body else []
        return f"class Model({self._base}):\n" + textwrap.indent("\n\n".join(methods), "    ")

    def init_inputs(self) -> str:
        return function("get_init_inputs", [], [listed("return [", self._passed.values(), "]")])

    def adjust(self, built: nn.Module) -> None:
        """Has the constructor do what the user's did afterwards. In `built`, memory that was never written is NaN."""
        wanted, dtypes = weights(self._module), {name: tensor.dtype for name, tensor in weights(built).items()}
        floating = {name: tensor.dtype for name, tensor in wanted.items() if tensor.is_floating_point()}
        for name, weight in built.named_parameters():
            if name in floating and weight.isnan().any():
                scale = float(wanted[name].float().square().mean().sqrt()) or 0.02
                self._init.append(f"torch.nn.init.normal_({_attribute(name)}, std={scale:.2g})")
        for name, weight in built.named_parameters() if self._call.gradients is not None else ():
            if name in wanted and weight.requires_grad != wanted[name].requires_grad:
                self._init.append(f"{_attribute(name)}.requires_grad_({wanted[name].requires_grad})")
        if any(x.dim() == 4 and not x.is_contiguous() for x in self._module.parameters()):
            self._init.append("self.to(memory_format=torch.channels_last)")
        if all(dtypes.get(name) == dtype for name, dtype in floating.items()):
            return
        usual = Counter(floating.values()).most_common(1)[0][0]
        if len(set(floating.values())) == 1 and not any(dtype.is_complex for dtype in dtypes.values()):
            self._init.append(f"self.to({usual})")
            return
        self._init.append(f"for weight in self.parameters():\n    weight.data = weight.data.to({usual})")
        dtypes |= {name: usual for name, _ in built.named_parameters()}
        for name in (name for name, dtype in floating.items() if dtypes.get(name) != dtype):
            self._init.append(f"{_attribute(name)}.data = {_attribute(name)}.data.to({floating[name]})")


def function(name: str, parameters: list[str], body: list[str]) -> str:
    return listed(f"def {name}(", parameters, "):") + "\n" + textwrap.indent("\n".join(body), "    ")


def _attribute(path: str) -> str:
    return re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", f"self.{path}")


def _holds_modules(value: Any) -> bool:
    return any(isinstance(leaf, nn.Module) for _, leaf in leaves(value, ""))
