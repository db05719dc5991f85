"""Reads YAML as people mean it, and refuses it where plain YAML would silently change a setting.

For example, YAML reads `"\\boxed"` as a backspace and `oxed`, and `010` as 8. To see such mistakes, this
module looks at the text of each node before PyYAML turns the nodes into values.
"""

import logging
import re
from collections.abc import Iterator
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from megarl.config.keys import kinds_of, traits_of
from megarl.config.migrations import is_stored_config
from megarl.config.schema.section import Trait
from megarl.config.schema.tasks import split_task_key

_NULL, _STR, _BOOL, _INT, _FLOAT = (f"tag:yaml.org,2002:{t}" for t in ("null", "str", "bool", "int", "float"))
_COLON = re.compile(r"\s*:")
_SWEEP_PREFIX = re.compile(r"^sweep\.(grid|arms\.[^.]+)\.")
# A LaTeX command whose first letter makes a YAML escape. \n and \t are usually meant as escapes, so only
# well-known commands count for those two.
_LATEX_COMMAND = (
    r"[abfv_][a-zA-Z]*|[erLNP][a-zA-Z]+"
    r"|t(?:ext[a-z]*|imes|heta|frac|ilde|riangle|an|au|o(?= ))\b"
    r"|n(?:eq|abla|otin|ewline|u|e(?= ))\b"
)
_UNESCAPED_LATEX = re.compile(rf"(?<!\\)(?:\\\\)*(\\(?:{_LATEX_COMMAND}))")
_BACKSLASH_N = re.compile(r"\\n(?![a-z])")  # but not a LaTeX command such as \neq
_BACKSLASH_HINT = "inside double quotes a backslash is an escape; double it, or use single quotes"
_NO_BREAK_SPACE_HINT = "this line has a no-break space; type an ordinary one"
# For a line that YAML cannot parse: a pattern to look for in it, and the message to give if it is there.
_SYNTAX_HINTS = {
    r"^\s*```": "this line is a Markdown code fence; delete it",
    r"^ *\t": "this line is indented with a tab; use spaces",
    r"[\[{,].*(?<![\"'])\$\{": "inside {} or [], a reference needs quotes, as in {key: '${oc.env:NAME}'}",
    "\xa0": _NO_BREAK_SPACE_HINT,
}

log = logging.getLogger(__name__)


class BadYaml(ValueError):
    def __init__(self, problem: str, mark: Any = None) -> None:
        super().__init__(problem)
        self.line: int = mark.line + 1 if mark else 1


class _Loader(yaml.SafeLoader):
    """Reads `1e-5` as a number. YAML 1.1 reads it as text."""


class _Dumper(yaml.SafeDumper):
    """Quotes text that `_Loader` would read as a number."""


_EXPONENT = (_FLOAT, re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789"))
_Loader.add_implicit_resolver(*_EXPONENT)
_Dumper.add_implicit_resolver(*_EXPONENT)


def write_yaml(tree: dict[str, Any]) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def write_yaml_line(value: Any) -> str:
    """Writes a value without line breaks, so that a comment can follow it."""

    class LineDumper(_Dumper):
        def choose_scalar_style(self) -> str:
            style = super().choose_scalar_style()
            assert self.analysis
            needs_quotes = self.analysis.multiline or self.analysis.scalar.lower() == "none"
            return '"' if needs_quotes else style

    text = yaml.dump([value], Dumper=LineDumper, default_flow_style=True, allow_unicode=True, width=2**30)
    return text.strip()[1:-1]


def read_yaml(source: str | bytes, key: str = "") -> Any:
    """Reads a whole recipe or, if `key` is given, the value of that key. Raises BadYaml."""
    try:
        text = yaml.reader.Reader(source).prefix(len(source)).removesuffix("\0")  # decodes UTF-8 or UTF-16
        text, root = _parse_with_hydra_mappings(text)
        if root is None:
            return None
        _check_nodes(root, key, text)
        return _Loader("").construct_document(root)
    except yaml.MarkedYAMLError as error:
        raise BadYaml(_explain_syntax_error(error), _error_position(error)) from None
    except RecursionError:
        raise BadYaml("the settings are nested too deeply") from None
    except BadYaml:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise BadYaml(f"cannot be read as UTF-8 YAML: {error}") from None


def backslash_n_problem(key: str, text: str) -> str | None:
    """Returns a message if prompt text has a backslash and an n where a line break is surely meant."""
    if Trait.PROMPT_TEXT not in traits_of(key) or "\n" in text or not _BACKSLASH_N.search(text):
        return None
    return (
        r"\n would reach the run as a backslash and an n. Put the text in double quotes, "
        r"where \n is a line break and \\n those two characters"
    )


def means_unset(key: str, word: str) -> bool:
    """Whether an unquoted word means null.

    Python's `None` does too, except where it may be a value: `actor.recompute=none`, or an entry of a
    mapping, such as `cluster.env.NCCL_NET_PLUGIN=none`.
    """
    if word.lower() in ("null", "~"):
        return True
    kinds = kinds_of(key)
    is_entry = split_task_key(key)[1].count(".") > 1
    return word.lower() == "none" and not is_entry and bool(kinds) and word not in kinds


def _parse_with_hydra_mappings(text: str) -> tuple[str, Node | None]:
    """Returns the text and its root node, after adding the spaces that Hydra's `{a:1}` lacks.

    YAML reads `{a:1}` as a key "a:1" without a value.
    """
    while root := yaml.compose(text, _Loader):
        unspaced = [
            name
            for _, node in _walk(root, "")
            for name in _names_without_colon(node, text)
            if name.style is None and ":" in name.value
        ]
        if not unspaced:
            break
        after_colon = text.index(":", unspaced[0].start_mark.index) + 1
        text = f"{text[:after_colon]} {text[after_colon:]}"
    return text, root


def _check_nodes(root: Node, root_key: str, text: str) -> None:
    """Refuses typing mistakes, and gives each unquoted value the type that its key takes."""
    # A stored config must open with the values that its run trained with, even those that were mistakes.
    is_stored = isinstance(root, MappingNode) and is_stored_config(
        {str(name.value) for name, _ in root.value}
    )
    for key, node in _walk(root, root_key):
        if isinstance(node, MappingNode):
            _check_names(node, text, allow_no_break_spaces=is_stored)
        elif isinstance(node, ScalarNode):
            mistake = _typing_mistake(key, node, text)
            if mistake and is_stored:
                log.warning("%s: %s", key, mistake)
            elif mistake:
                raise BadYaml(mistake, node.start_mark)
            elif node.style is None and not is_stored:
                node.tag = _intended_tag(key, node)


def _walk(node: Node, key: str) -> Iterator[tuple[str, Node]]:
    """Yields this node and all values below it, each with the dotted key that it sets."""
    yield _SWEEP_PREFIX.sub("", key), node
    if isinstance(node, MappingNode):
        for name, value in node.value:
            yield from _walk(value, f"{key}.{name.value}".removeprefix("."))
    elif isinstance(node, SequenceNode):
        for item in node.value:
            yield from _walk(item, key)


def _names_without_colon(node: Node, text: str) -> list[ScalarNode]:
    """Returns a mapping's names that no colon follows, such as the `a` of `{a, b: 1}`."""
    if not isinstance(node, MappingNode):
        return []
    return [
        name
        for name, value in node.value
        if isinstance(name, ScalarNode) and value.tag == _NULL and not _COLON.match(text, name.end_mark.index)
    ]


def _check_names(mapping: MappingNode, text: str, *, allow_no_break_spaces: bool) -> None:
    if bare := _names_without_colon(mapping, text):
        name = bare[0].value.partition("=")[0]  # what follows may be a secret
        raise BadYaml(f"{name} has no value; write {{name: value}}", bare[0].start_mark)
    seen = set()
    for name, _ in mapping.value:
        if str(name.value) in seen:
            raise BadYaml(f"{name.value} is set twice", name.start_mark)
        if "\xa0" in str(name.value) and not allow_no_break_spaces:
            raise BadYaml(_NO_BREAK_SPACE_HINT, name.start_mark)
        seen.add(str(name.value))


def _typing_mistake(key: str, node: ScalarNode, text: str) -> str | None:
    """Returns a message if YAML reads this value differently from how its author would."""
    written = text[node.start_mark.index : node.end_mark.index]
    if node.style == '"' and (command := _UNESCAPED_LATEX.search(written)):
        return f"{command[1]} would not reach the run as written: {_BACKSLASH_HINT}"
    if node.style in (None, "'") and (problem := backslash_n_problem(key, node.value)):
        return problem
    if node.style is not None:  # the mistakes below happen only without quotes
        return None
    if Trait.PROMPT_TEXT in traits_of(key):
        if re.match(r" *###", text[node.end_mark.index :]):
            return "YAML takes ### and what follows for a comment; put the text in single quotes"
        if re.fullmatch(r"“.*”", written, re.DOTALL):
            return "curly quotes would become part of the text; use straight ones"
    if node.tag in (_INT, _FLOAT) and str not in kinds_of(key):
        if re.fullmatch(r"[-+]?0+[1-7][0-7]+", written):
            return f"YAML takes {written} for an octal number; drop the leading zero, or quote it as text"
        if ":" in written:
            return f"YAML takes {written} for a number in base 60; write a plain number, or quote it as text"
    return None


def _intended_tag(key: str, node: ScalarNode) -> str:
    """Returns the YAML type of an unquoted value. If the key takes text, `1.10` and `007` stay as typed."""
    if node.tag == _NULL or means_unset(key, node.value):
        return _NULL
    # `prompt_suffix: false` is surely a mistake, which the schema refuses. A variable may well be "false".
    if str in kinds_of(key) and (node.tag != _BOOL or ".env." in key):
        return _STR
    return node.tag


def _error_position(error: yaml.MarkedYAMLError) -> Any:
    # PyYAML notices a missing colon only on the next line, but remembers where the key began.
    return error.context_mark if error.context == "while scanning a simple key" else error.problem_mark


def _explain_syntax_error(error: yaml.MarkedYAMLError) -> str:
    if "double-quoted" in str(error.context) and "escape" in str(error.problem):
        return f"{error.problem}: {_BACKSLASH_HINT}"
    mark = _error_position(error)
    lines = str(mark.buffer).splitlines() if mark else []
    line = lines[mark.line] if mark and mark.line < len(lines) else ""
    for pattern, hint in _SYNTAX_HINTS.items():
        if re.search(pattern, line):
            return hint
    if error.problem == "mapping values are not allowed here":
        if mark.line and ":\xa0" in lines[mark.line - 1]:  # YAML has read both lines as one text
            return "the line before has a no-break space after its colon; type an ordinary one"
        return f"{error.problem}; check the indentation, and put text that holds ': ' in quotes"
    return str(error.problem)
