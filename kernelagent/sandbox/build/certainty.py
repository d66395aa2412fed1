"""Decides whether stock `load_inline` would fail too, given an error on the fast path.

The fast path hides most of torch's headers, so an error of its own making must lead to a stock build. But the commonest
errors should come back in seconds, so each kind has a rule for when the missing headers can't be the cause.
"""

import re
from pathlib import Path

from kernelagent.sandbox.build.commands import Commands, run
from kernelagent.sandbox.build.diagnostics import Diagnostic
from kernelagent.sandbox.build.request import BuildRequest

_UNDECLARED = [
    re.compile(pattern)
    for pattern in (
        r"identifier \"(?P<name>\w+)\" is undefined",
        r"(?P<scope>namespace \S+|the global scope) has no (member )?\"(?P<name>\w+)\"",
        r"(template argument )?'(?P<scope>[\w:]*::)?(?P<name>\w+)' (was not|has not been) declared",
        r"'(?P<name>\w+)' (?P<scope>in namespace \S+ )?does not name a (template )?type",
        r"'(?P<name>\w+)' is not a member of (?P<scope>\S+)",
        r"there are no arguments to '(?P<name>\w+)' that depend",
    )
]
_PLAIN = re.compile(
    r"expected (?!constructor|template-name|class-name|type-specifier|nested-name)|stray |unrecognized token"
    r"|re(declaration|definition) of|conflicting declaration|.*has already been (declared|defined)"
    r"|'(const )?class at::Tensor' has no member named|too (few|many) arguments (to|in) function"
)
"""Mistakes of grammar, and others that no further declaration could mend."""
_HEADERS_MATTER = re.compile(
    r"incomplete|must be a class or namespace|not a (template|namespace|type name)|must be a namespace|operator<<"
    r"|constructor, destructor|template-name|class-name|type-specifier|nested-name|undefined|not declared|kernelagent"
    r"|\b(torch|at|c10)::(nn|autograd|jit)|initializer but incomplete|deduce|explicit type is missing|storage class"
)
_NVCC_ONLY = re.compile(r"half|bfloat|fp8|cuda::|\b(min|max|abs)\b", re.IGNORECASE)
"""What may mean something else to g++ than to nvcc."""
_TORCH = re.compile(r"\b(torch|at|c10|std)::|\b(C10|TORCH|AT)_")
_SCOPES = re.compile(
    r"""^\#.*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""
    r"""|(?P<open>\bnamespace\b[^;{]*\{|\bextern\s*"C(?:\+\+)?"\s*\{|\benum\b[^;{()]*\{|[{(])|(?P<close>[})])""",
    re.MULTILINE,
)


class Certainty:
    def __init__(self, request: BuildRequest, commands: Commands) -> None:
        self._request, self._commands = request, commands

    def sure(self, errors: list[Diagnostic], *, device: bool, wide: bool) -> list[Diagnostic]:
        """The errors worth showing, or none if stock might succeed. `wide`: all of <torch/types.h> was there."""
        if not errors:
            return []
        first = errors[0]
        if not first.file:
            return errors if device and first.text.startswith("ptxas") else []
        expanded = _Expanded(self._request, self._commands)
        # An unknown name can be the cause of an error that is reported just before it.
        on_its_line = [error for error in errors if (error.file, error.line) == (first.file, first.line)]
        if any(expanded.declares(error, device=device) for error in on_its_line):
            return []
        if not self._stands(first, device=device, wide=wide):
            return []
        return [
            error for error in errors if error.file and not (error.header or expanded.declares(error, device=device))
        ]

    def _stands(self, error: Diagnostic, *, device: bool, wide: bool) -> bool:
        text = _file(self._request, error).split("\n")[max(0, error.line - 2) : error.line]
        if error.header:
            return False
        if _undeclared(error) or error.text.endswith("No such file or directory"):
            return True
        if error.line > _file(self._request, error).count("\n") + 1:
            return False
        if _PLAIN.match(error.text):
            return not (device and _TORCH.search("\n".join(text)))
        if _HEADERS_MATTER.search(error.text):
            return False
        if device:
            return not _TORCH.search("\n".join([error.text, error.detail, *text]))
        return wide and not (error.file == "cuda.cu" and _NVCC_ONLY.search("\n".join([error.text, *text])))


class _Expanded:
    """The file as stock's compiler would see it, asked whether it declares a name."""

    def __init__(self, request: BuildRequest, commands: Commands) -> None:
        self._request, self._commands = request, commands
        self._headers: dict[str, str] = {}

    def declares(self, error: Diagnostic, *, device: bool) -> bool:
        """Errs towards yes."""
        if not (found := _undeclared(error)):
            return False
        name, source = found["name"], _file(self._request, error)
        lines = source.split("\n")
        line = "".join(lines[error.line - 1 : error.line])
        by_argument = not device and bool(re.search(rf"\b{name}\s*[(<]", line))
        anywhere = bool(found.groupdict().get("scope")) or by_argument or _opens_namespaces(source)
        before = "\n".join([*lines[: error.line - 1], re.sub(r"[^;}]*$", "", line.rpartition(name)[0])])
        headers = self._headers.get(error.file) or self._expand(error.file, source)
        return not headers or _declared(name, f"{headers}\n{_without_comments(before)}", anywhere)

    def _expand(self, file: str, source: str) -> str:
        path = Path("real", file)
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join(re.findall(r"^\s*#(?:.*\\\n)*.*", _without_comments(source), re.MULTILINE)) + "\n")
        outcome = run(self._commands.preprocess(path))
        self._headers[file] = "" if outcome.failed else outcome.output
        return self._headers[file]


def _declared(name: str, text: str, anywhere: bool) -> bool:
    """Whether the name stands outside all functions and classes: at global scope, or else in any namespace."""
    if re.search(rf"^\s*#\s*define\s+{name}\b", text, re.MULTILINE):
        return True
    places = [found.start() for found in re.finditer(rf"{name}\b", text)]
    places = [place for place in reversed(places) if not re.match(r".\w|::", text[place - 2 : place].rjust(2), re.S)]
    hiding: list[bool] = []
    for token in _SCOPES.finditer(text) if places else ():
        while places and places[-1] < token.end():
            within = places.pop() >= token.start() and not token["open"]
            if not within and not any(hiding):
                return True
        if opener := token["open"]:
            named = opener.startswith("namespace") and not re.match(r"namespace\s*\{", opener)
            hiding.append(len(opener) == 1 or (named and not anywhere))
        elif token["close"] and hiding:
            hiding.pop()
    return bool(places) and not any(hiding)


def _undeclared(error: Diagnostic) -> re.Match[str] | None:
    return next(filter(None, (pattern.match(error.text) for pattern in _UNDECLARED)), None)


def _opens_namespaces(source: str) -> bool:
    return bool(re.search(r"\bnamespace\b", source))


def _without_comments(text: str) -> str:
    return re.sub(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', lambda found: found[1] or " ", text, flags=re.DOTALL)


def _file(request: BuildRequest, error: Diagnostic) -> str:
    return request.cpp_file if error.file == "main.cpp" else request.cuda_file or ""
