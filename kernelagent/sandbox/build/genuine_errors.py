"""Decides whether stock `load_inline` would fail too, given an error on the fast path.

The fast path hides most of torch's headers, so an error of its own making must lead to a stock build. But the commonest
errors should come back in seconds, so each kind has a rule for when the missing headers can't be the cause.
"""

import itertools
import re
import threading

from kernelagent.sandbox.build.commands import Commands, run, write
from kernelagent.sandbox.build.diagnostics import MAX_ERRORS, Diagnostic
from kernelagent.sandbox.build.names import Names, declared_in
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
    r"|(cannot convert|invalid conversion from) '(const )?(at::Tensor|[\w ]+\*)'( \{.*\})? to '[\w ]+\*?'$"
)
"""Mistakes of grammar, and others that no further declaration could mend."""
_HEADERS_MATTER = re.compile(
    r"incomplete|must be a class or namespace|not a (template|namespace|type name)|must be a namespace|operator<<"
    r"|constructor, destructor|template-name|class-name|type-specifier|nested-name|undefined|not declared|kernelagent"
    r"|\b(torch|at|c10)::(nn|autograd|jit)|initializer but incomplete|deduce|explicit type is missing|storage class"
)
_BACK_END = re.compile(r"ptxas|nvcc fatal +: Unsupported gpu architecture")
_NVCC_ONLY = re.compile(r"half|bfloat|fp8|cuda::|\b(min|max|abs)\b", re.IGNORECASE)
"""What may mean something else to g++ than to nvcc."""
_TORCH = re.compile(r"\b(torch|at|c10|std)::|\b(C10|TORCH|AT)_")


class GenuineErrors:
    def __init__(self, request: BuildRequest, commands: Commands) -> None:
        self._request, self._commands = request, commands
        self._headers: dict[str, Names | None] = {}
        self._lock = threading.Lock()

    def sure(self, errors: list[Diagnostic], *, device: bool, wide: bool) -> list[Diagnostic]:
        """The errors up to the first doubtful one; so none, if stock might succeed. `wide`: ATen was all there."""
        if errors and not errors[0].file:
            return errors if device and _BACK_END.match(errors[0].text) else []
        sure: list[Diagnostic] = []
        # An unknown name can be the cause of an error that is reported just before it, so a line stands or falls whole.
        for _, group in itertools.groupby(errors, lambda error: (error.file, error.line)):
            first, *others = group
            if len(sure) > MAX_ERRORS or not self._stands(first, device=device, wide=wide):
                break
            if any(self._stock_declares(error, device=device) for error in (first, *others)):
                break
            sure += [first, *filter(_undeclared, others)]
        return sure

    def _stands(self, error: Diagnostic, *, device: bool, wide: bool) -> bool:
        lines = self._lines(error)
        generated = error.line > len(lines)
        if error.header or not error.file or (generated and error.file == "cuda.cu"):
            return False
        if _undeclared(error) or error.text.endswith("No such file or directory"):
            return True
        if generated:
            return False
        context = "\n".join([error.text, error.detail, *lines[max(0, error.line - 2) : error.line]])
        if device and _TORCH.search(context):
            return False
        if _PLAIN.match(error.text):
            return True
        if _HEADERS_MATTER.search(error.text):
            return False
        return device or (wide and not (error.file == "cuda.cu" and _NVCC_ONLY.search(context)))

    def _stock_declares(self, error: Diagnostic, *, device: bool) -> bool:
        """Whether the name that the error misses is in the file as stock's compiler sees it. Errs towards yes."""
        if not (found := _undeclared(error)):
            return False
        name, lines = found["name"], self._lines(error)
        line = "".join(lines[error.line - 1 : error.line])
        own = _without_comments("\n".join([*lines[: error.line - 1], *re.findall(rf"^(.*[;}}]).*\b{name}\b", line)]))
        by_argument = not device and re.search(rf"\b{name}\s*[(<]", line)
        anywhere = found.groupdict().get("scope") or by_argument or re.search(r"\bnamespace\b", own)
        if (headers := self._expanded(error)) is None:
            return True
        return any(name in (names.anywhere if anywhere else names.unqualified) for names in (headers, declared_in(own)))

    def _expanded(self, error: Diagnostic) -> Names | None:
        """What the file's directives bring, with torch's real headers."""
        with self._lock:
            if error.file not in self._headers:
                source = _without_comments("\n".join(self._lines(error)))
                directives = re.findall(r"^[ \t]*#(?:.*\\\n)*.*\n?", source, re.MULTILINE)
                outcome = run(self._commands.preprocess(write(f"real/{error.file}", "".join(directives))))
                self._headers[error.file] = None if outcome.failed else declared_in(outcome.output)
        return self._headers[error.file]

    def _lines(self, error: Diagnostic) -> list[str]:
        return (self._request.cpp_file if error.file == "main.cpp" else self._request.cuda_file or "").split("\n")


def _undeclared(error: Diagnostic) -> re.Match[str] | None:
    return next(filter(None, (pattern.match(error.text) for pattern in _UNDECLARED)), None)


def _without_comments(text: str) -> str:
    return re.sub(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', lambda found: found[1] or " ", text, flags=re.DOTALL)
