"""PyTorch's own ways to run a workload. Each is the very lines that its user is told to write."""

import re

from torch import nn

from kernelagent.export.runtime.guard import ALIGNMENT, REALIGN
from kernelagent.schema.baselines import Level, up_to
from kernelagent.schema.workload import Setting

_CHANNELS_LAST = ["model.to(memory_format=torch.channels_last)", "torch.backends.cudnn.benchmark = True"]
_STATIC = 'model.generation_config.cache_implementation = "static"'
_RECOMPILES = "torch._dynamo.config.recompile_limit = 256"


def settings_for(model: nn.Module, entries: list[str], level: Level, *, on_gpu: bool, generates: bool) -> list[Setting]:
    """`entries` are the outermost modules that it calls. The first setting is the plain one."""
    arguments = _compile_arguments(level, on_gpu=on_gpu)
    plain = base = Setting(name="eager")
    if generates:
        base = Setting(name="static cache", lines=[_STATIC, "model.generation_config.disable_compile = True"])
    elif any(isinstance(module, nn.Conv2d) for module in model.modules()):
        base = Setting(name="channels-last", lines=_CHANNELS_LAST)
    compiled: dict[str, list[str]] = {}
    for name, argument in arguments.items():
        if not (generates and on_gpu):
            compiled[name] = [*base.lines, *(f"{_attribute(path)}.compile({argument})" for path in entries)]
        elif argument:  # There transformers compiles the decode steps itself.
            config = f"model.generation_config.compile_config = transformers.CompileConfig({argument})"
            compiled[name] = ["import transformers", _STATIC, config]
    if arguments and not generates and (stacks := _stacks(model)):
        # A model may make a slower call of its blocks while it is compiled, as by spelling out a causal mask.
        loops = [f"for block in {_attribute(path)}: block.compile()" for path in stacks]
        compiled["compile each block"] = [*base.lines, _RECOMPILES, *loops]
    prefix = "" if base is plain else f"{base.name} + "
    others = [Setting(name=prefix + name, lines=lines, uncompiled=base.name) for name, lines in compiled.items()]
    settings = [plain, *[base] * (base is not plain), *others]
    # As from_pretrained maps them from a file. An export would copy them in every call.
    first = [REALIGN] * (not on_gpu and any(weight.data_ptr() % ALIGNMENT for weight in model.parameters()))
    return [each.model_copy(update={"lines": first + each.lines}) for each in settings]


def _compile_arguments(level: Level, *, on_gpu: bool) -> dict[str, str]:
    """For each of a task's compiled baselines. A whole model gets its CUDA graphs from Inductor's mode."""
    arguments = {}
    for method in dict.fromkeys(each.method for each in up_to(level) if each.method.backend):
        if method.backend != "inductor":
            arguments[method.name] = f'backend="{method.backend}"'
        elif method.mode == "default":
            arguments |= {method.name: ""} | ({"reduce-overhead": 'mode="reduce-overhead"'} if on_gpu else {})
        else:
            arguments[method.name] = f'mode="{method.mode.removesuffix("-no-cudagraphs")}"'
    return arguments


def is_stack(module: nn.Module) -> bool:
    """A container with several blocks of one class."""
    kinds = [type(child) for child in module.children() if next(child.children(), None) is not None]
    return isinstance(module, nn.ModuleList | nn.Sequential) and len(set(kinds)) < len(kinds)


def _stacks(model: nn.Module) -> list[str]:
    """The innermost, of those that a loop in Python goes through."""
    paths = [path for path, module in model.named_modules() if isinstance(module, nn.ModuleList) and is_stack(module)]
    return [path for path in paths if not any(other.startswith(f"{path}.") for other in paths)][:8]


def _attribute(path: str) -> str:
    return f'model.get_submodule("{path}")' if re.search(r"(^|\.)\d|[^\w.]", path) else f"model.{path}".rstrip(".")
