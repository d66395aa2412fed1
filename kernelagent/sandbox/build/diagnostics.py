"""Turns a compiler's output into the few errors that a model can act on."""

import re
from dataclasses import dataclass

from kernelagent.errors import MachineError
from kernelagent.sandbox.build.request import BuildFailure, BuildRequest, cpp_line, cuda_line

MAX_ERRORS = 5
_WIDTH = 400

_GCC = r"(?P<file>[^:(]+):(?P<line>\d+)(?::\d+)?: (?:fatal )?error: (?P<text>.*)"
_NVCC = r"(?P<file>[^:(]+)\((?P<line>\d+)\): (?:catastrophic )?[Ee]rror(?: #[\w-]+)?: (?P<text>.*)"
_TOOL = (
    r"(?:\S*/)?(?P<text>(?:ptxas|nvcc|nvlink|cc1plus|[cg]\+\+|gcc|ld|ninja|sh)\b.*(?:error|fatal|cannot|not found).*)"
)
_LINKER = r".*(?P<text>multiple definition of [^;]*|undefined reference to .*)"
_ERRORS = [re.compile(pattern) for pattern in (_GCC, _NVCC, _TOOL, _LINKER)]
_OWN_PLACE = re.compile(r"\b(?P<file>main\.cpp|cuda\.cu)[:(](?P<line>\d+)|at line (?P<at>\d+)(?: of \S*cuda\.cu)?$")
_DETAIL = re.compile(r" +(argument types are.*|operand types are.*)|.*: note: ((?:candidate|suggested alt).*)")
_MACHINE = re.compile(r"No space left on device|Disk quota exceeded")


@dataclass
class Diagnostic:
    text: str
    file: str = ""
    """main.cpp or cuda.cu, if the error can be traced to either."""
    line: int = 0
    header: str = ""
    """Where the error itself lies, if not in the candidate's text."""
    detail: str = ""


def parse(output: str) -> list[Diagnostic]:
    lines = [line[:2000] for line in output.split("\n", 20_000)]
    found = [(index, match) for index, line in enumerate(lines) if (match := _error(line))][: 10 * MAX_ERRORS]
    bounds = [-1, *(index for index, _ in found), len(lines)]
    return [
        _diagnostic(match, lines[bounds[n] + 1 : index], lines[index + 1 : bounds[n + 2]])
        for n, (index, match) in enumerate(found)
    ]


def explain(request: BuildRequest, output: str) -> BuildFailure:
    """For a build that failed, whatever its output."""
    if errors := parse(output):
        return report(request, errors)
    _blame_machine(output)
    lines = [line for line in output.splitlines() if not re.search(r"^(ninja:|FAILED:)|\[\d+/\d+\] | -isystem ", line)]
    return BuildFailure(message="\n".join(["The build failed.", *map(_short, lines[-MAX_ERRORS:])]))


def report(request: BuildRequest, errors: list[Diagnostic]) -> BuildFailure:
    _blame_machine("\n".join(error.text for error in errors if not error.text.startswith(("#error", "static"))))
    paragraphs = list(dict.fromkeys(_paragraph(request, error) for error in errors))
    more = ["More errors follow."] if len(paragraphs) > MAX_ERRORS else []
    if errors and errors[0].header and (macros := _early_macros(request)):
        more.append(f"These macros stand before an #include, and may break it: {macros}. Move them below it.")
    return BuildFailure(message="\n".join(paragraphs[:MAX_ERRORS] + more))


def _early_macros(request: BuildRequest) -> str:
    heads = (source.rpartition("#include")[0] for source in (request.cpp_source, request.cuda_source or ""))
    return ", ".join([name for head in heads for name in re.findall(r"#define +(\w+)", head)][:10])


def _blame_machine(output: str) -> None:
    if _MACHINE.search(output):
        raise MachineError("The disk filled up during a build. Free some space in the temporary folder.")


def _error(line: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.match(line) for pattern in _ERRORS)), None)


def _diagnostic(match: re.Match[str], before: list[str], after: list[str]) -> Diagnostic:
    details = [found[1] or found[2] for line in after if (found := _DETAIL.match(line))]
    error = Diagnostic(match["text"].strip(), detail=details[0] if details else "")
    name = (match.groupdict().get("file") or "").rpartition("/")[2]
    if name in ("main.cpp", "cuda.cu"):
        error.file, error.line = name, int(match["line"])
    elif name:
        error.header = name
        # g++ names the use of a template before the error and that of a macro after it; nvcc names both after it.
        context = [line for line in reversed(before) if "required from" in line or "included from" in line][:3]
        context += [line for line in after if "in expansion of" in line or "instantiation of" in line]
        if place := next(filter(None, map(_OWN_PLACE.search, context)), None):
            error.file, error.line = place["file"] or "cuda.cu", int(place["line"] or place["at"])
    return error


def _paragraph(request: BuildRequest, error: Diagnostic) -> str:
    source = {"main.cpp": cpp_line, "cuda.cu": cuda_line}[error.file](request, error.line) if error.file else None
    in_binding = error.file == "main.cpp" and error.line > request.cpp_file.count("\n") + 1
    where = {"main.cpp": "cpp_sources", "cuda.cu": "cuda_sources"}.get(error.file, error.header or "build")
    lines = [f"{'binding of `functions`' if in_binding else where}: error: {_short(error.text)}"]
    if source:
        lines.append(f"    {source[:_WIDTH]}")
    if error.detail:
        lines.append(f"  note: {_short(error.detail)}")
    if in_binding and "not declared" in error.text:
        lines.append("  note: each name in `functions` must be declared in cpp_sources")
    return "\n".join(lines)


def _short(text: str) -> str:
    return re.sub(r"(?<![\w.>)])/(?:[\w.+@-]+/)+", "", text.strip())[:_WIDTH]
