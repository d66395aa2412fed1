"""Splits cuda.cu in two: device code for nvcc, without torch's headers, and host code for g++.

Each half is the whole file with the other's declarations erased, so lines keep their numbers. nvcc's half has
every kernel's launch stub, and the host's half declares the kernel as a function and so calls that stub.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from kernelagent.sandbox.build import launches
from kernelagent.sandbox.build.outline import Item, Outline
from kernelagent.sandbox.build.tokens import Draft, Source, Unsupported, spell

_SPACES = {"__global__", "__device__", "__constant__", "__shared__"}
_STATELESS = {"const", "constexpr", "typedef", "using", "namespace", "static_assert", "template"}
_STATELESS |= {"struct", "class", "union", "enum"}
_TORCH_NAMES = {"torch", "at", "c10"}
_DEVICE_NAMES = {"nvcuda", "wmma", "cooperative_groups", "cub"}
_TORCH_HEADER = re.compile(r'[<"](torch|ATen|c10)/')
_DEVICE_HEADER = re.compile(
    r'[<"](mma\.h|cooperative_groups|cub/|cuda/(?!std/)|cuda_(pipeline|awbarrier)|curand_kernel)'
)
_UNSUPPORTED = re.compile(r"\b(__CUDACC\w*|__NVCC__|__managed__|__COUNTER__|thrust|cutlass|cute)\b|(ATen|c10)/\S*\.cuh")


@dataclass
class Halves:
    device: str
    host: str
    templates: set[str]
    """The names of the kernels that are templates. Only the compiled host half knows which instances it needs."""


def split(text: str) -> Halves:
    if found := _UNSUPPORTED.search(text):
        raise Unsupported(f"the source uses {found[0]}")
    return _Splitter(Source(text)).run()


class _Splitter:
    def __init__(self, source: Source) -> None:
        self.source, self.code, self.outline = source, source.code, Outline(source)
        self.device, self.host = Draft(source), Draft(source)
        items = self.outline.items
        self.kernels = [item for item in items if "__global__" in item.specifiers]
        self.host_code = [item for item in items if not item.specifiers & _SPACES]
        self.host_words = self._host_words()
        self.used_on_device = set[str]().union(*(w for w in map(self.outline.words_of, items) if w & _SPACES))
        self.host_only, self.device_only = set(_TORCH_NAMES), set(_DEVICE_NAMES)
        """Names that the other half lacks. A declaration that uses one is left out of that half too."""

    def run(self) -> Halves:
        self._includes()
        self._launches()
        for item in self.outline.items:
            if item.kind == "namespace":
                # What one half defines, the other must be able to link to.
                for half in (self.device, self.host):
                    half.replace(self.code[item.start], "inline namespace kernelagent_unnamed")
            elif "__global__" in item.specifiers:
                self._kernel(item)
            elif item.specifiers & _SPACES:
                (self._device_function if item.kind == "function" else self._device_variable)(item)
            else:
                (self._host_function if item.kind == "function" else self._declaration)(item)
        templates = {self.outline.name_of(item) for item in self.kernels if "template" in item.specifiers}
        return Halves(str(self.device), str(self.host), templates)

    def _host_words(self) -> set[str]:
        """What the host's code mentions, directly or through functions that are for both sides."""
        words = set[str]().union(*map(self.outline.words_of, self.host_code))
        shared = [item for item in self.outline.items if self._for_both(item)]
        while reached := [item for item in shared if item.name is None or self.outline.name_of(item) in words]:
            shared = [item for item in shared if item not in reached]
            words = words.union(*map(self.outline.words_of, reached))
        return words

    def _for_both(self, item: Item) -> bool:
        return "__device__" in item.specifiers and bool(item.specifiers & {"__host__", "constexpr"})

    def _includes(self) -> None:
        changed: set[str] = set()
        for line in self.source.directives:
            rest = spell(line.tokens[2:])
            if line.kind in ("define", "undef") and rest and not rest.startswith("_USE_MATH"):
                name = line.tokens[2].text
                changed = changed | {name} if line.kind == "define" else changed ^ {name}
            if line.kind == "include" and _TORCH_HEADER.match(rest):
                if changed:
                    raise Unsupported("a macro may change torch's headers")
                self.device.erase(line.tokens)
            elif line.kind == "include" and _DEVICE_HEADER.match(rest):
                self.host.erase(line.tokens)

    def _launches(self) -> None:
        """Also refuses what nvcc would refuse of the host's code, but g++ would take."""
        kernels = set(map(self.outline.name_of, self.kernels))
        functions = {self.outline.name_of(item) for item in self.outline.items if item.kind == "function"}
        overloaded = {self.outline.name_of(item) for item in self.host_code}
        launched = [name for macro in self.source.macros for name in launches.rewrite(self.host, macro, in_macro=True)]
        for item in self.host_code:
            tokens = self.code[item.start : item.stop]
            launched += launches.rewrite(self.host, tokens)
            for name in kernels - overloaded & {token.text for token in tokens}:
                if re.search(rf"\b{name} ?(<[^<>;]*> ?)?\(", spell(tokens)):
                    raise Unsupported("a kernel is called without a launch")
        if {name.text for name in launched} & (functions - kernels):
            raise Unsupported("a function that is not a kernel is launched")

    def _kernel(self, item: Item) -> None:
        if item.kind != "function" or item.name is None or item.specifiers & {"inline", "__forceinline__", "auto"}:
            raise Unsupported("a kernel's declaration is unusual")
        static = [token for token in self.code[item.start : item.name] if token.text == "static"]
        if "static" in item.specifiers and not static:
            raise Unsupported("a macro makes a kernel static")
        self.device.erase(static)
        self.host.erase(static)
        if item.body is not None:
            self.host.erase_code(item.body, item.stop)
            self.host.replace(self.code[item.body], ";")
        elif self.code[item.start].text == "template" and self.code[item.start + 1].text != "<":
            self.host.erase_code(item.start, item.stop)

    def _device_function(self, item: Item) -> None:
        if not self._for_both(item) or not (item.name is None or self.outline.name_of(item) in self.host_words):
            self.host.erase_code(item.start, item.stop)
        elif not item.specifiers & {"inline", "__inline__", "__forceinline__", "constexpr", "static"}:
            # nvcc's half has the host's copy too, and two that are not inline would clash.
            tokens = self.code[item.start : item.stop]
            self.host.surround(next(t for t in tokens if "__host__" in self.outline.words([t])), before="inline ")

    def _device_variable(self, item: Item) -> None:
        """The runtime knows such a variable by the address of a stand-in that is private to nvcc's half."""
        name, tokens = self.outline.name_of(item), self.code[item.start : item.stop]
        if "constexpr" in item.specifiers:
            return
        if item.name is None or name not in self.host_words or "__shared__" in item.specifiers:
            self.host.erase_code(item.start, item.stop)
            return
        several = "," in self.outline.words(self.code[item.start : item.name])
        if several or item.kind == "class" or item.specifiers & {"const", "extern", "template"}:
            raise Unsupported("the host uses a device variable whose declaration is unusual")
        if self._has_second_declarator(item.name, item.stop):
            raise Unsupported("the host uses a device variable that is declared along with others")
        address, twin = f"kernelagent_address_of_{name}", f"kernelagent_twin_of_{name}"
        self.device.surround(tokens[-1], after=f" void* {address}() {{ return (void*)&{name}; }}")
        self.host.replace(self.code[item.name], twin)
        self.host.surround(
            tokens[-1], after=f" void* {address}(); static auto& {name} = *(decltype({twin})*){address}();"
        )

    def _has_second_declarator(self, index: int, stop: int) -> bool:
        while index < stop and self.code[index].text != ",":
            index = max(index, self.source.partner.get(index, index)) + 1
        return index < stop

    def _host_function(self, item: Item) -> None:
        words, name = self.outline.words_of(item), self.outline.name_of(item)
        if words & _SPACES:
            raise Unsupported("a host function holds device code")
        if item.specifiers & {"constexpr", "consteval"} and not words & self.host_only:
            return
        head = self.outline.words(self.code[item.start : item.body or item.stop])
        if name in self.used_on_device and not head & (self.host_only | {"::", "Tensor"}):
            # Device code may mean this one, and then nvcc must get to refuse it. Or it's a variable: `dim3 tile(8, 8)`.
            if item.body is not None:
                self.device.erase_code(item.body, item.stop)
                self.device.replace(self.code[item.body], ";")
        else:
            self.device.erase_code(item.start, item.stop)
        self.host_only.add(name)

    def _declaration(self, item: Item) -> None:
        """A type, an alias or a variable goes to each half that can compile it. State lives in the host's alone."""
        words, name = self.outline.words_of(item), self.outline.name_of(item)
        wanted = words & _SPACES or name in self.used_on_device
        needs_host = words & self.host_only or _uses_containers(words)
        if host_only := not item.specifiers & _STATELESS or (needs_host and not wanted):
            self.device.erase_code(item.start, item.stop)
            self.host_only.add(name)
        bodies = list(self._device_bodies(item))
        hidden = {index for body in bodies for index in body}
        visible = (self.code[index] for index in range(item.start, item.stop) if index not in hidden)
        if self.outline.words(visible) & self.device_only:
            if host_only:
                raise Unsupported("a declaration needs both halves' headers")
            self.host.erase_code(item.start, item.stop)
            self.device_only.add(name)
            return
        for body in bodies:
            # The method stays, so that the class is laid out and passed alike. Calling it fails at the link.
            self.host.erase_code(body.start, body.stop)
            self.host.replace(self.code[body.start], "{ kernelagent_device_only(); }")

    def _device_bodies(self, item: Item) -> Iterator[range]:
        for member in item.members:
            yield from self._device_bodies(member)
            device_only = "__device__" in member.specifiers and not self._for_both(member)
            if member.kind == "function" and member.body and device_only:
                yield range(member.body, member.stop)


def _uses_containers(words: set[str]) -> bool:
    return "std" in words and bool(words & {"vector", "string", "map", "unordered_map", "mutex", "unique_ptr"})
