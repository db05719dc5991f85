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
_THOUSANDS = re.compile(
    r"(?P<pair>(?:[(\[]|\\\{)[-\d,]+(?:[)\]]|\\\}))|(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!\d|,\S)"
)
_VARIABLE = re.compile(r"\\(?:text|begin|end|mathbb)\{[^{}]*\}|\\[a-zA-Z]+|(?P<letter>[a-zA-Z])")
_FRACTIONAL = re.compile(r"(?<![\d.])\d*\.\d+")


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, period = match[1] or "0", match[2], match[3]
    numerator = int(whole + fixed + period) - int(whole + fixed)
    return rf"\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


def _scaled(match: re.Match[str]) -> str:
    number = Decimal(f"{match[1].replace(',', '')}e{_SCALES[match[3]]}")
    return f"{number:f}{match[2] or ''}"


_REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # Delimiters, spacing and fonts.
    (r"(?<=\d)(?:,\\!|\{,\})\s*(?=\d{3}(?!\d))", ""),  # these commas can only mark thousands
    (r"^[\s*]+|\*\*\.?\s*$", ""),
    (r"\\?\$|(?<!\\)\\[()\[\]]|\\displaystyle|\\!|\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z])\.?", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad|\s", " "),
    (r"(?<=\\\\)\[[\d.]+(?:pt|e[mx]|mm)\]", ""),
    (r"^\s*\\begin\{(align\w*\*?)\}(?:.*\\\\)?(.+?)\\end\{\1\}", r"\2"),  # the last line of a derivation
    (r"^\s*&?\s*(?:=|\\approx|\\simeq|\\sim)(?![a-z])|&(?=\s*=)|\\(?:text)?color\{\w+\}", ""),
    (r"\{\\rm\b", r"\\text{"),
    (r"\\[dtc]frac", r"\\frac"),
    (rf"\\(?:mathbf|boldsymbol|bm|underline)\s*{_BRACED}", r"\1"),
    (r"\\(?:text(?:bf|it|rm|normal|sf)?|mathrm|mathit|mbox)\s*\{", r"\\text{"),
    (r"\\text\{([^a-zA-Z{}]*|\s*\(?[A-J]\)\s*[^a-zA-Z{}]*)\}", r"\1"),
    (r"(?<=[\d}])\s*\\text\{([ei])\}(?![-+{]|\d)", r" \1"),
    # Words.
    (r"(=.*?)(?:\\text\{\s*|\b)for (?:all|any|every)\b(?!.*(?:odd|even)).*", r"\1"),
    (r"(?<=[\s\d}),])(?:\\text\{[\s,]*(?:and|or)\s*\}|(?:and|or)\b)", ","),
    (r"\\text\{(pi|[nxyz])\}", r" \1"),
    (r"(?<=\d)(?:\^\{?)?(?:\\text\{)?(?:st|nd|rd|th)\}*\s*$", ""),
    (r"\\text\{d\}(?=\s*[a-z\\])", "d"),
    (r"(?i)^(?:\\text\{)?(?:the |final )*answer(?: is)?[\s:]*\}?[\s:]*", ""),
    (r",\s*,|;", ","),
    (r"[\s.,。]+$", ""),
    # Programs' and plain text's ways to write a formula.
    (r"[⁰¹²³⁴-⁹⁻⁺]+", lambda match: f"^{{{match[0].translate(_SUPERSCRIPTS)}}}"),
    (r"\b(?:np|numpy|math)\.", ""),
    (r"\*\*", "^"),
    (r"√\s*([\d.]+|[a-z])", r"\\sqrt{\1}"),
    (r"(?:√|\\?sqrt)\s*\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt{\1}"),
    (r"(?<![\\a-zA-Z])(pi|(?:arc)?(?:sin|cos|tan)|log|ln|exp)(?![a-zA-Z])", r"\\\1"),
    (r"(?<=\d) *x *(?=10 *\^)", r"\\times "),
    (r"\^\s*(-\d+|\d{2,})(?![\d.])", r"^{\1}"),
    # Numbers.
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"(?<![\d.^_])\d{1,3}(?: +\d{3})+(?![\d/])", lambda match: match[0].replace(" ", "")),
    (r"(?<![\d.^_])(\d+) +(\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"^(-?[\d.]+)((?: +-?[\d.]+)+)$", lambda match: ", ".join(match[0].split())),
    (r"(?<=\d)\.(?![\d.]|\\overline)", ""),
    (r"(\d*)\.(\d*)\\overline\{(\d+)\}", _repeating),
    (rf"((?:\d+,(?=\d{{3}}))*{_DECIMAL})\s*(\\text\{{)?\s*({'|'.join(_SCALES)})\b", _scaled),
    (r"\\text\{\s*\}", ""),
]
_COMPILED = [(re.compile(pattern), replacement) for pattern, replacement in _REWRITES]


def standard_latex(text: str) -> str:
    text = text.translate(_SYMBOLS)
    if whole := re.fullmatch(r"[\s$]*\\text\w*\s*\{([^{}]*\d[^{}]*)\}[\s$]*", text):
        text = whole[1]
    for pattern, replacement in _COMPILED:
        text = pattern.sub(replacement, text)
    return text.strip()


def without_e_notation(latex: str) -> str:
    """math-verify would read `6.1e21` as 6.1 times Euler's number times 21."""
    return _E_NOTATION.sub(lambda match: f"{Decimal(f'{match[1]}e{match[2] or match[3]}'):f}", latex)


def decimals(latex: str) -> list[Decimal]:
    return [Decimal(number) for number in _FRACTIONAL.findall(latex)]


def with_exact_decimals(latex: str) -> str:
    """math-verify rounds decimals to six places, at which all small ones are equal."""

    def fraction(match: re.Match[str]) -> str:
        whole, _, places = match[0].partition(".")
        return rf"{{\frac{{{(whole + places).lstrip('0') or 0}}}{{10^{{{len(places)}}}}}}}"

    return _FRACTIONAL.sub(fraction, latex)


def with_cases_apart(first: str, second: str) -> tuple[str, str]:
    """math-verify takes `M` for `m`. Where an answer has both, the capital becomes an unused letter."""
    letters = [set(_VARIABLE.sub(lambda match: match["letter"] or "", latex)) for latex in (first, second)]
    capitals = sorted(
        {letter for own in letters for letter in own if letter.isupper() and letter.lower() in own}
    )
    used = {letter.lower() for own in letters for letter in own}
    names = dict(zip(capitals, (letter for letter in "qwzyjkuvbp" if letter not in used), strict=False))

    def rename(match: re.Match[str]) -> str:
        return names.get(match[0], match[0])

    return _VARIABLE.sub(rename, first), _VARIABLE.sub(rename, second)


def split_list(latex: str) -> list[str]:
    """The items between the commas that are outside all brackets and do not mark thousands."""
    latex = _THOUSANDS.sub(lambda match: match["pair"] or match[0].replace(",", ""), latex)
    items, depth, start = [], 0, 0
    for match in re.finditer(r"[(\[{)\]},]", latex):
        if match[0] != ",":
            depth += 1 if match[0] in "([{" else -1
        elif depth == 0:
            items.append(latex[start : match.start()])
            start = match.end()
    return [item.strip() for item in (*items, latex[start:])]
