"""Separates a value from the unit after it. Units are never converted."""

import re

# Each tuple lists the spellings of one unit, its standard name first.
_SYNONYMS = [
    ("mm", "millimeter", "millimetre"),
    ("cm", "centimeter", "centimetre"),
    ("m", "meter", "metre"),
    ("km", "kilometer", "kilometre"),
    ("nm", "nanometer"),
    ("in", "inch", "inches"),
    ("ft", "foot", "feet"),
    ("yd", "yard"),
    ("mi", "mile"),
    ("mg", "milligram"),
    ("g", "gram"),
    ("kg", "kilogram"),
    ("lb", "pound"),
    ("oz", "ounce"),
    ("ml", "milliliter"),
    ("l", "liter", "litre"),
    ("gal", "gallon"),
    ("ms", "millisecond"),
    ("s", "sec", "second"),
    ("min", "minute"),
    ("h", "hr", "hour"),
    ("yr", "year"),
    ("deg", "degree", "circ"),
    ("rad", "radian"),
    ("dollar", "usd"),
    ("%", "percent"),
    ("hz", "hertz"),
    ("j", "joule"),
    ("w", "watt"),
    ("pa", "pascal"),
    ("mol", "mole"),
]
_WITHOUT_SYNONYMS = ["day", "week", "month", "cent", "am", "pm"]
_WITHOUT_SYNONYMS += ["khz", "mhz", "ghz", "ev", "kev", "mev", "gev", "kj", "kw", "kpa", "mpa"]
_STANDARD_NAMES = {name: names[0] for names in _SYNONYMS for name in names}
_STANDARD_NAMES |= {name: name for name in _WITHOUT_SYNONYMS}

_LETTERS = "m|s|g|h|K|N|J|W|V|L"  # may be units after a space; any other bare letter is a variable
_SHORT_NAMES = "|".join([*(name for name in _STANDARD_NAMES if len(name) == 2), "mph", "[ap]\\.m\\.?", "sq"])
_POWER = r"(?:\s*\^\s*(?:\{\s*-?\d\s*\}|\d))?"
_TEXT = r"\\(?:text|operatorname)\s*\{(?:[^{}\d,]|\^\{?-?\d\}?)*\}"
_QUOTIENT = rf"\\frac(?:\{{\s*{_TEXT}{_POWER}\s*\}}){{2}}"
_SYMBOL = r"\\(?:Omega|AA)\b | \\mu\s*(?:(?=\\text)|[msg]\b) | [MLR]_\{?\\odot\}? | \\?%"
_DEGREES = r"\^\s*(?:\\circ|\{\s*\\circ\s*\})(?:\s*[CF]\b)? | \\degree"
# LaTeX marks these as units: `\text{cm}`, `\frac{\text{m}}{\text{s}}`, `\Omega`, `%`, `^\circ`.
_MARKED = f"{_TEXT} | {_QUOTIENT} | {_SYMBOL} | {_DEGREES}"
# A unit in plain letters: a known abbreviation, a word with a vowel such as "eggs", or non-ASCII text.
_BARE = rf"(?<![\\a-zA-Z])(?:(?i:{_SHORT_NAMES})|(?=[a-z]*[aeiou])[a-z]{{3,}}|[^\x00-\x7f]+)(?![a-zA-Z])"
_FIRST_FACTOR = rf"{_MARKED} | {_BARE} | (?<=\s)(?:{_LETTERS})\b"
# A whole unit, which may have several factors, as in `m/s^2` or "eggs a day".
_UNIT = re.compile(
    rf"(?>{_FIRST_FACTOR}){_POWER}(?>\s*(?:/|\\cdot)?\s*(?:{_MARKED}|{_BARE}|\b(?:{_LETTERS}|a|of)\b){_POWER})*\s*",
    re.VERBOSE,
)
_ENDS_A_VALUE = re.compile(r"(?:[\d})\]]|\\pi)\s*$")
_HAS_VARIABLE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]")
# These look like units, but "5 or more" and "5 squared" are not 5.
_CHANGES_THE_VALUE = re.compile(
    r"\b(?:or|not|least|most|factorial)\b|^(?:\\text\{)?\s*(?:squared|cubed)"
    r"|^[a-zA-Z] +[a-zA-Z]\b(?!\^\{?-)"  # `2 g h` is a product
)
_BASE = re.compile(r"(\d+)_\{?(\d+)\}?")  # the base in `52_8` is treated as a unit


def split_unit(latex: str) -> tuple[str, frozenset[str]]:
    """Returns the value without its unit, and the standard names of the known units that it had."""
    if based := _BASE.fullmatch(latex):
        return based[1], frozenset([f"base {based[2]}"])
    for start in range(1, len(latex)):
        if not _UNIT.fullmatch(latex, start):
            continue
        value = latex[:start].strip()
        unit = latex[start:]
        follows_a_number = _ENDS_A_VALUE.search(value) and not _HAS_VARIABLE.search(value.rpartition("=")[2])
        is_marked = unit.startswith(("\\", "^")) and not re.search(r"[-+=_^/(]$", value)
        if value and (follows_a_number or is_marked) and not _CHANGES_THE_VALUE.search(unit):
            return value, _known_units(unit)
        break  # only the longest ending that looks like a unit is considered
    return latex, frozenset()


def _known_units(unit: str) -> frozenset[str]:
    words = re.findall(r"[a-z]+|%", unit.lower().replace(".", "").replace("mph", "mi/h"))
    # Among other words, "in" does not mean inches.
    words = [word for word in words if word != "in" or set(words) <= {"text", "in", "sq", "square"}]
    names = set()
    for word in words:
        if word in _STANDARD_NAMES:
            names.add(_STANDARD_NAMES[word])
        elif len(word) > 2 and word.removesuffix("s") in _STANDARD_NAMES:
            names.add(_STANDARD_NAMES[word.removesuffix("s")])
    return frozenset(names)
