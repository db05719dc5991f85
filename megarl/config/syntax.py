"""YAML, read as people mean it. Where plain YAML would change a setting in silence, this refuses it."""

import logging
import re
from collections.abc import Collection, Iterator
from typing import Any, Literal

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from megarl.config.keys import kinds_of
from megarl.config.schema import Config
from megarl.config.schema.tasks import split_task_key

_TAG = "tag:yaml.org,2002:"
PROSE = ("data.system_prompt", "data.prompt_suffix", "rollout.stop")
_RELEASED_SECTIONS = 12  # a stored config names them all, and its format_version
_COLON = re.compile(r"\s*:")
_SWEPT = re.compile(r"^sweep\.(grid|arms\.[^.]+)\.")
# An escape that is the start of a LaTeX command. \n and \t are mostly meant, so theirs go by name.
_COMMAND = (
    r"[abfv_][a-zA-Z]*|[erLNP][a-zA-Z]+"
    r"|t(?:ext[a-z]*|imes|heta|frac|ilde|riangle|an|au|o(?= ))\b"
    r"|n(?:eq|abla|otin|ewline|u|e(?= ))\b"
)
_LOST_BACKSLASH = re.compile(rf"(?<!\\)(?:\\\\)*(\\(?:{_COMMAND}))")
_SPELT_LINE_BREAK = re.compile(r"\\n(?![a-z])")  # and not a LaTeX command
_BACKSLASH_CURE = "inside double quotes a backslash is an escape; double it, or use single quotes"
# What a line that YAML cannot read may hold, and what to say of it.
_CAUSES = {
    r"^\s*```": "this line is a Markdown code fence; delete it",
    r"^ *\t": "this line is indented with a tab; use spaces",
    r"[\[{,].*(?<![\"'])\$\{": "inside {} or [], a reference needs quotes, as in {key: '${oc.env:NAME}'}",
    "\xa0": "this line has a no-break space; type an ordinary one",
}

log = logging.getLogger(__name__)


class BadYaml(ValueError):
    def __init__(self, problem: str, mark: Any) -> None:
        super().__init__(problem)
        self.line: int = mark.line + 1 if mark else 1


class _Loader(yaml.SafeLoader):
    pass


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would take for a number."""


# YAML 1.1 takes 1e-5 for text.
_EXPONENT = (f"{_TAG}float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789"))
_Loader.add_implicit_resolver(*_EXPONENT)
_Dumper.add_implicit_resolver(*_EXPONENT)


def write_yaml(tree: dict[str, Any]) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def read_yaml(source: str | bytes, key: str = "") -> Any:
    """A whole recipe, or the value of `key`."""
    try:
        text = yaml.reader.Reader(source).prefix(len(source)).removesuffix("\0")
        text, root = _compose(text)
        if root is None:
            return None
        stored = isinstance(root, MappingNode) and is_stored_config(
            [str(name.value) for name, _ in root.value]
        )
        for own_key, node in _walk(root, key):
            if isinstance(node, MappingNode):
                _check_names(node, text, stored=stored)
            if not isinstance(node, ScalarNode):
                continue
            # A run's own config must open as it was trained, whatever slip it was started with.
            if slip := _slip(own_key, node, text):
                if not stored:
                    raise BadYaml(slip, node.start_mark)
                log.warning("%s: %s", own_key, slip)
            if node.style is None and not stored:
                _retag(own_key, node)
        return _Loader("").construct_document(root)
    except yaml.MarkedYAMLError as error:
        raise BadYaml(_cause(error), _place(error)) from None
    except RecursionError:
        raise BadYaml("the settings are nested too deeply", None) from None
    except BadYaml:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise BadYaml(f"cannot be read as UTF-8 YAML: {error}", None) from None


def spelt_line_break(key: str, text: str) -> str | None:
    """What to say of a prompt or a stop string that has a backslash and an n, but no real line break."""
    if split_task_key(key)[1] not in PROSE or "\n" in text or not _SPELT_LINE_BREAK.search(text):
        return None
    return (
        r"\n would reach the run as a backslash and an n. Put the text in double quotes, "
        r"where \n is a line break and \\n those two characters"
    )


def is_stored_config(names: Collection[str]) -> bool:
    """Whether a run wrote the file that has these names at its top level."""
    return "format_version" in names and len(Config.model_fields.keys() & names) >= _RELEASED_SECTIONS


def means_unset(key: str, word: str) -> bool:
    """Python's None counts too, except where it may be a value, as in NCCL_NET_PLUGIN=none."""
    if word.lower() in ("null", "~"):
        return True
    kinds = kinds_of(key)
    is_entry = split_task_key(key)[1].count(".") > 1
    return word.lower() == "none" and not is_entry and bool(kinds) and word not in kinds


def _compose(text: str) -> tuple[str, Node | None]:
    """Hydra's {a:1} is to YAML the key "a:1" without a value, so each gets its space."""
    while root := yaml.compose(text, _Loader):
        mappings = (node for _, node in _walk(root, "") if isinstance(node, MappingNode))
        bare = (name for node in mappings for name in _without_value(node, text))
        tight = [name for name in bare if name.style is None and ":" in name.value]
        if not tight:
            break
        after_colon = text.index(":", tight[0].start_mark.index) + 1
        text = f"{text[:after_colon]} {text[after_colon:]}"
    return text, root


def _walk(node: Node, key: str) -> Iterator[tuple[str, Node]]:
    """Each value, with the dotted key that it sets."""
    yield _SWEPT.sub("", key), node
    if isinstance(node, MappingNode):
        for name, value in node.value:
            yield from _walk(value, f"{key}.{name.value}".removeprefix("."))
    elif isinstance(node, SequenceNode):
        for item in node.value:
            yield from _walk(item, key)


def _without_value(mapping: MappingNode, text: str) -> list[ScalarNode]:
    """The names that no colon follows."""
    return [
        name
        for name, value in mapping.value
        if isinstance(name, ScalarNode)
        and value.tag == f"{_TAG}null"
        and not _COLON.match(text, name.end_mark.index)
    ]


def _check_names(mapping: MappingNode, text: str, *, stored: bool) -> None:
    if bare := _without_value(mapping, text):
        name = bare[0].value.partition("=")[0]  # what follows may be a secret
        raise BadYaml(f"{name} has no value; write {{name: value}}", bare[0].start_mark)
    seen = set()
    for name, _ in mapping.value:
        if str(name.value) in seen:
            raise BadYaml(f"{name.value} is set twice", name.start_mark)
        if "\xa0" in str(name.value) and not stored:
            raise BadYaml(_CAUSES["\xa0"], name.start_mark)
        seen.add(str(name.value))


def _slip(key: str, node: ScalarNode, text: str) -> str | None:
    """Why this scalar is not what its author sees in it."""
    written, after = text[node.start_mark.index : node.end_mark.index], text[node.end_mark.index :]
    if node.style == '"' and (command := _LOST_BACKSLASH.search(written)):
        return f"{command[1]} would not reach the run as written: {_BACKSLASH_CURE}"
    if node.style in (None, "'") and (problem := spelt_line_break(key, node.value)):
        return problem
    if node.style is not None:
        return None
    is_prose = split_task_key(key)[1] in PROSE
    if is_prose and re.match(r" *###", after):
        return "YAML takes ### and what follows for a comment; put the text in single quotes"
    if is_prose and re.fullmatch(r"“.*”", written, re.DOTALL):
        return "curly quotes would become part of the text; use straight ones"
    is_number = node.tag in (f"{_TAG}int", f"{_TAG}float") and str not in kinds_of(key)
    if is_number and re.fullmatch(r"[-+]?0+[1-7][0-7]+", written):
        return f"YAML takes {written} for an octal number; drop the leading zero, or quote it as text"
    if is_number and ":" in written:
        return f"YAML takes {written} for a number in base 60; write a plain number, or quote it as text"
    return None


def _retag(key: str, node: ScalarNode) -> None:
    """Where a key takes text, `1.10` and `007` stay as typed. `false` does only as a variable's value."""
    kinds = kinds_of(key)
    if node.tag == f"{_TAG}null":
        return
    # In a recipe, a lower-case `none` has always been text.
    if means_unset(key, node.value) and (node.value == "None" or not kinds & {str, Literal}):
        node.tag = f"{_TAG}null"
    elif str in kinds and (node.tag != f"{_TAG}bool" or ".env." in key):
        node.tag = f"{_TAG}str"


def _place(error: yaml.MarkedYAMLError) -> Any:
    """A missing colon is noticed only on the next line."""
    return error.context_mark if error.context == "while scanning a simple key" else error.problem_mark


def _cause(error: yaml.MarkedYAMLError) -> str:
    if "double-quoted" in str(error.context) and "escape" in str(error.problem):
        return f"{error.problem}: {_BACKSLASH_CURE}"
    mark = _place(error)
    lines = str(mark.buffer).splitlines() if mark else []
    line = lines[mark.line] if mark and mark.line < len(lines) else ""
    for pattern, cause in _CAUSES.items():
        if re.search(pattern, line):
            return cause
    if error.problem == "mapping values are not allowed here":
        if mark.line and ":\xa0" in lines[mark.line - 1]:  # YAML has read on from there, as one text
            return "the line before has a no-break space after its colon; type an ordinary one"
        return f"{error.problem}; check the indentation, and put text that holds ': ' in quotes"
    return str(error.problem)
