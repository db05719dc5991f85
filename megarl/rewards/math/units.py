"""Separates a value from the unit after it. Units are never converted."""

import re

_SPELLINGS = """
    mm millimeter millimetre | cm centimeter centimetre | m meter metre | km kilometer kilometre
    | nm nanometer | in inch inches | ft foot feet | yd yard | mi mile
    | mg milligram | g gram | kg kilogram | lb pound | oz ounce | ml milliliter | l liter litre | gal gallon
    | ms millisecond | s sec second | min minute | h hr hour | day | week | month | yr year
    | deg degree circ | rad radian | dollar usd | cent | % percent | am | pm
    | hz hertz | khz | mhz | ghz | ev | kev | mev | gev | j joule | kj | w watt | kw | pa pascal | kpa | mpa
    | mol mole
"""
_UNITS = {name: group.split()[0] for group in _SPELLINGS.split("|") for name in group.split()}
_LETTERS = "m|s|g|h|K|N|J|W|V|L"  # after a space; any other bare letter is a variable
_SHORT_NAMES = "|".join([*(name for name in _UNITS if len(name) == 2), "mph", "[ap]\\.m\\.?", "sq"])
_POWER = r"(?:\s*\^\s*(?:\{\s*-?\d\s*\}|\d))?"
_TEXT = r"\\(?:text|operatorname)\s*\{(?:[^{}\d,]|\^\{?-?\d\}?)*\}"
_QUOTIENT = rf"\\frac(?:\{{\s*{_TEXT}{_POWER}\s*\}}){{2}}"
_SYMBOL = r"\\(?:Omega|AA)\b | \\mu\s*(?:(?=\\text)|[msg]\b) | [MLR]_\{?\\odot\}? | \\?%"
_DEGREES = r"\^\s*(?:\\circ|\{\s*\\circ\s*\})(?:\s*[CF]\b)? | \\degree"
_MARKED = f"{_TEXT} | {_QUOTIENT} | {_SYMBOL} | {_DEGREES}"
_BARE = rf"(?<![\\a-zA-Z])(?:(?i:{_SHORT_NAMES})|(?=[a-z]*[aeiou])[a-z]{{3,}}|[^\x00-\x7f]+)(?![a-zA-Z])"
_FIRST = rf"{_MARKED} | {_BARE} | (?<=\s)(?:{_LETTERS})\b"
_UNIT = re.compile(
    rf"(?>{_FIRST}){_POWER}(?>\s*(?:/|\\cdot)?\s*(?:{_MARKED}|{_BARE}|\b(?:{_LETTERS}|a|of)\b){_POWER})*\s*",
    re.VERBOSE,
)
_ENDS_A_VALUE = re.compile(r"(?:[\d})\]]|\\pi)\s*$")
_HAS_VARIABLE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]")
_CHANGES_THE_VALUE = re.compile(
    r"\b(?:or|not|least|most|factorial)\b|^(?:\\text\{)?\s*(?:squared|cubed)"
    r"|^[a-zA-Z] +[a-zA-Z]\b(?!\^\{?-)"  # `2 g h` is a product
)
_BASE = re.compile(r"(\d+)_\{?(\d+)\}?")


def split_unit(latex: str) -> tuple[str, frozenset[str]]:
    """The value, and those of its units that are known, each by one name."""
    if based := _BASE.fullmatch(latex):
        return based[1], frozenset([f"base {based[2]}"])
    for start in range(1, len(latex)):
        if not _UNIT.fullmatch(latex, start):
            continue
        value, unit = latex[:start].strip(), latex[start:]
        follows_a_number = _ENDS_A_VALUE.search(value) and not _HAS_VARIABLE.search(value.rpartition("=")[2])
        is_marked = unit.startswith(("\\", "^")) and not re.search(r"[-+=_^/(]$", value)
        if value and (follows_a_number or is_marked) and not _CHANGES_THE_VALUE.search(unit):
            return value, _known_units(unit)
        break
    return latex, frozenset()


def _known_units(unit: str) -> frozenset[str]:
    words = re.findall(r"[a-z]+|%", unit.lower().replace(".", "").replace("mph", "mi/h"))
    # Among other words, "in" is no inch.
    words = [word for word in words if word != "in" or set(words) <= {"text", "in", "sq", "square"}]
    names = (
        _UNITS.get(word) or (_UNITS.get(word.removesuffix("s")) if len(word) > 2 else None) for word in words
    )
    return frozenset(name for name in names if name)
