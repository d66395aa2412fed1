import ast
import subprocess
import sys

from exporting import CANDIDATE, CPU, PREPARATION, TASK, rendered
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from kernelagent.export.rendering import comment, literal
from kernelagent.schema.preparation import Value

awkward = st.lists(
    st.sampled_from(["'''", '"""', "\\", "\n", "\r", "'", '"', "\0", "\f", "\u2028", "\u202e", "\ud800", "{{"])
    | st.text()
).map("".join)


@seed(1)
@settings(max_examples=300, deadline=None, database=None)
@given(awkward)
def test_any_text_stays_text(text):
    for ending in ("", "\n"):
        assert ast.literal_eval(literal(text + ending).encode().decode()) == text + ending
    assert ast.parse(comment(text).encode()).body == []


def test_what_a_run_says_adds_no_statement():
    escape = "\n'''\"\"\"\rraise SystemExit\n#"
    text = rendered(
        CANDIDATE + escape,
        task=TASK.model_copy(update={"filename": escape, "source": escape, "helpers": {escape: escape}}),
        machine=CPU.model_copy(update={"name": escape, "torch": escape, "capability": escape}),
        preparation=PREPARATION.model_copy(update={"inputs": [Value(name=escape, dtype=escape, literal=escape)]}),
    )
    assert [type(node) for node in ast.parse(text).body] == [type(node) for node in ast.parse(rendered()).body]


def test_the_header_says_where_and_how_well_and_the_sources_can_be_read():
    text = rendered()
    header = text.partition("\n\n")[0]
    assert all(
        fact in header for fact in ("Test CPU", "torch 2.14", "2.00x over eager", "2.0e-07", "float64", "strict")
    )
    assert TASK.source in text
    assert CANDIDATE in text


def test_the_header_names_the_kinds_of_input_that_were_never_checked():
    skipping = PREPARATION.model_copy(update={"skipped_variants": ["signed", "ramp"]})
    assert "SKIP_VARIANTS turns off: signed, ramp." in rendered(preparation=skipping).partition("\n\n")[0]
    assert "SKIP_VARIANTS" not in rendered().partition("\n\n")[0]


def test_it_needs_only_torch_and_no_name_is_undefined():
    text = rendered()
    imports = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Import | ast.ImportFrom)]
    packages = {(getattr(node, "module", None) or node.names[0].name).partition(".")[0] for node in imports}
    assert packages - sys.stdlib_module_names == {"torch"}
    lint = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F821,F811", "-"]
    done = subprocess.run(lint, input=text, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout
