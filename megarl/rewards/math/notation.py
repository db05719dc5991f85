"""Rewrites the usual spellings of an answer as LaTeX that math-verify reads correctly."""

# ruff: noqa: RUF001 - look-alike characters are what models and spreadsheets write

import re
from collections.abc import Callable
from decimal import Decimal

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
_COMMANDS = {"×": "times", "·": "cdot", "⋅": "cdot", "±": "pm", "∪": "cup", "π": "pi", "∞": "infty"}
_COMMANDS |= {"≤": "le", "≥": "ge", "≠": "ne", "≈": "approx"}
_SYMBOLS = str.maketrans(
    {symbol: f"\\{command} " for symbol, command in _COMMANDS.items()}
    | {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5E)}  # full-width ASCII
    | {"−": "-", "–": "-", "÷": "/", "°": r"^\circ ", "~": " "}
    | {"½": r"\frac{1}{2}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}"}
    | dict.fromkeys("€£¥₹`", "")
)
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_BRACED = r"\{((?:[^{}]|\{[^{}]*\})*)\}"
_DECIMAL = r"(?:\d+\.\d*|\.\d+|\d+)"
_E_NOTATION = re.compile(
    rf"(?<![\w.])({_DECIMAL})(?:[eE]|\\text\{{[eE]\}})(?:([-+]?\d{{1,4}})|\{{([-+]?\d{{1,4}})\}})(?![\d.])"
)
# A number such as `1,234`. In brackets (`pair`), as in `(1,234)`, the comma separates two numbers.
_THOUSANDS = re.compile(
    r"(?P<pair>(?:[(\[]|\\\{)[-\d,]+(?:[)\]]|\\\}))|(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!\d|,\S)"
)
# `letter` is a single letter outside any LaTeX command or text.
_VARIABLE = re.compile(r"\\(?:text|begin|end|mathbb)\{[^{}]*\}|\\[a-zA-Z]+|(?P<letter>[a-zA-Z])")
_NUMBER_WITH_POINT = re.compile(r"(?<![\d.])\d*\.\d+")


def _repeating_decimal_as_fraction(match: re.Match[str]) -> str:
    whole, fixed, period = match.groups()
    whole = whole or "0"
    numerator = int(whole + fixed + period) - int(whole + fixed)
    return rf"\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


def _apply_scale_word(match: re.Match[str]) -> str:
    number = Decimal(f"{match[1].replace(',', '')}e{_SCALES[match[3]]}")
    return f"{number:f}{match[2] or ''}"


# Patterns and their replacements. They are applied in order, and later ones rely on earlier ones.
_REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # --- Delimiters, spacing and fonts ---
    # `10,\!080` and `10{,}080` become `10080`.
    (r"(?<=\d)(?:,\\!|\{,\})\s*(?=\d{3}(?!\d))", ""),
    # Removes Markdown's bold.
    (r"^[\s*]+|\*\*\.?\s*$", ""),
    # Removes delimiters such as `$` and `\(`, and `\left`, `\right` and their like.
    (r"\\?\$|(?<!\\)\\[()\[\]]|\\displaystyle|\\!|\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z])\.?", ""),
    # All kinds of space become a plain one.
    (r"(?<!\\)\\[,;: ]|\\q?quad|\s", " "),
    # Removes the spacing after a matrix's row, as in `\\[2pt]`.
    (r"(?<=\\\\)\[[\d.]+(?:pt|e[mx]|mm)\]", ""),
    # Keeps only the last line of a derivation in `align`.
    (r"^\s*\\begin\{(align\w*\*?)\}(?:.*\\\\)?(.+?)\\end\{\1\}", r"\2"),
    # Removes a leading `=` or `\approx`, alignment marks and colours.
    (r"^\s*&?\s*(?:=|\\approx|\\simeq|\\sim)(?![a-z])|&(?=\s*=)|\\(?:text)?color\{\w+\}", ""),
    # `{\rm cm}` becomes `\text{cm}`.
    (r"\{\\rm\b", r"\\text{"),
    # `\dfrac` becomes `\frac`.
    (r"\\[dtc]frac", r"\\frac"),
    # `\mathbf{1}` becomes `1`.
    (rf"\\(?:mathbf|boldsymbol|bm|underline)\s*{_BRACED}", r"\1"),
    # `\mathrm{cm}` and `\textbf{cm}` become `\text{cm}`.
    (r"\\(?:text(?:bf|it|rm|normal|sf)?|mathrm|mathit|mbox)\s*\{", r"\\text{"),
    # `\text{18}` and `\text{(C) 12}` lose the `\text`.
    (r"\\text\{([^a-zA-Z{}]*|\s*\(?[A-J]\)\s*[^a-zA-Z{}]*)\}", r"\1"),
    # `2\text{i}` becomes `2 i`.
    (r"(?<=[\d}])\s*\\text\{([ei])\}(?![-+{]|\d)", r" \1"),
    # --- Words ---
    # `f(x) = 2x for all x` loses its condition.
    (r"(=.*?)(?:\\text\{\s*|\b)for (?:all|any|every)\b(?!.*(?:odd|even)).*", r"\1"),
    # `4 or 9` becomes `4, 9`.
    (r"(?<=[\s\d}),])(?:\\text\{[\s,]*(?:and|or)\s*\}|(?:and|or)\b)", ","),
    # `\text{pi}` and `\text{x}` are a constant and a variable.
    (r"\\text\{(pi|[nxyz])\}", r" \1"),
    # `5th` becomes `5`.
    (r"(?<=\d)(?:\^\{?)?(?:\\text\{)?(?:st|nd|rd|th)\}*\s*$", ""),
    # `\text{d}x` becomes `dx`.
    (r"\\text\{d\}(?=\s*[a-z\\])", "d"),
    # Removes a leading "The answer is".
    (r"(?i)^(?:\\text\{)?(?:the |final )*answer(?: is)?[\s:]*\}?[\s:]*", ""),
    # Semicolons and doubled commas become one comma.
    (r",\s*,|;", ","),
    # Removes punctuation at the end.
    (r"[\s.,。]+$", ""),
    # --- Formulas written as code or plain text ---
    # `10²¹` becomes `10^{21}`.
    (r"[⁰¹²³⁴-⁹⁻⁺]+", lambda match: f"^{{{match[0].translate(_SUPERSCRIPTS)}}}"),
    # `np.sqrt` becomes `sqrt`.
    (r"\b(?:np|numpy|math)\.", ""),
    # `2**3` becomes `2^3`.
    (r"\*\*", "^"),
    # `√13` becomes `\sqrt{13}`.
    (r"√\s*([\d.]+|[a-z])", r"\\sqrt{\1}"),
    # `sqrt(13)` becomes `\sqrt{13}`.
    (r"(?:√|\\?sqrt)\s*\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt{\1}"),
    # `sin` becomes `\sin`.
    (r"(?<![\\a-zA-Z])(pi|(?:arc)?(?:sin|cos|tan)|log|ln|exp)(?![a-zA-Z])", r"\\\1"),
    # `6.1 x 10^21` gets a `\times`.
    (r"(?<=\d) *x *(?=10 *\^)", r"\\times "),
    # `10^21` becomes `10^{21}`.
    (r"\^\s*(-\d+|\d{2,})(?![\d.])", r"^{\1}"),
    # --- Numbers ---
    # `15{,}5` has a decimal comma.
    (r"(?<=\d)\{,\}(?=\d)", "."),
    # `10 080` becomes `10080`.
    (r"(?<![\d.^_])\d{1,3}(?: +\d{3})+(?![\d/])", lambda match: match[0].replace(" ", "")),
    # `3 1/2` becomes `3\frac{1}{2}`.
    (r"(?<![\d.^_])(\d+) +(\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    # `1 2 3` is a list.
    (r"^(-?[\d.]+)((?: +-?[\d.]+)+)$", lambda match: ", ".join(match[0].split())),
    # `1./3` becomes `1/3`.
    (r"(?<=\d)\.(?![\d.]|\\overline)", ""),
    # `0.\overline{3}` becomes a fraction.
    (r"(\d*)\.(\d*)\\overline\{(\d+)\}", _repeating_decimal_as_fraction),
    # `1.2 million` becomes `1200000`.
    (rf"((?:\d+,(?=\d{{3}}))*{_DECIMAL})\s*(\\text\{{)?\s*({'|'.join(_SCALES)})\b", _apply_scale_word),
    # Removes an empty `\text{}` that an earlier rule left.
    (r"\\text\{\s*\}", ""),
]
_COMPILED = [(re.compile(pattern), replacement) for pattern, replacement in _REWRITES]


def standard_latex(text: str) -> str:
    """Applies all the rewrites above."""
    text = text.translate(_SYMBOLS)
    if whole := re.fullmatch(r"[\s$]*\\text\w*\s*\{([^{}]*\d[^{}]*)\}[\s$]*", text):
        text = whole[1]  # the whole answer was wrapped, as in `\text{18 eggs}`
    for pattern, replacement in _COMPILED:
        text = pattern.sub(replacement, text)
    return text.strip()


def without_e_notation(latex: str) -> str:
    """Writes out `6.1e21`, which math-verify would read as 6.1 times Euler's number times 21."""
    return _E_NOTATION.sub(lambda match: f"{Decimal(f'{match[1]}e{match[2] or match[3]}'):f}", latex)


def find_decimals(latex: str) -> list[Decimal]:
    return [Decimal(number) for number in _NUMBER_WITH_POINT.findall(latex)]


def with_exact_decimals(latex: str) -> str:
    """Turns decimals into fractions. math-verify would round them to six places, making small ones equal."""

    def fraction(match: re.Match[str]) -> str:
        whole, _, places = match[0].partition(".")
        return rf"{{\frac{{{(whole + places).lstrip('0') or 0}}}{{10^{{{len(places)}}}}}}}"

    return _NUMBER_WITH_POINT.sub(fraction, latex)


def rename_clashing_capitals(first: str, second: str) -> tuple[str, str]:
    """Renames `M` to an unused letter if an answer also has `m`, because math-verify ignores case."""
    letters = [set(_VARIABLE.sub(lambda match: match["letter"] or "", latex)) for latex in (first, second)]
    capitals = {
        letter for found in letters for letter in found if letter.isupper() and letter.lower() in found
    }
    used = {letter.lower() for found in letters for letter in found}
    unused = [letter for letter in "qwzyjkuvbp" if letter not in used]
    names = dict(zip(sorted(capitals), unused, strict=False))

    def rename(match: re.Match[str]) -> str:
        return names.get(match[0], match[0])

    return _VARIABLE.sub(rename, first), _VARIABLE.sub(rename, second)


def split_list(latex: str) -> list[str]:
    """Splits at the commas that are outside all brackets and do not mark thousands."""
    latex = _THOUSANDS.sub(lambda match: match["pair"] or match[0].replace(",", ""), latex)
    items = []
    depth = start = 0
    for match in re.finditer(r"[(\[{)\]},]", latex):
        if match[0] != ",":
            depth += 1 if match[0] in "([{" else -1
        elif depth == 0:
            items.append(latex[start : match.start()])
            start = match.end()
    return [item.strip() for item in (*items, latex[start:])]
