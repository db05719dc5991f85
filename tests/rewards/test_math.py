"""What the built-in rewards take for a response's answer, and how they read a stored one."""

# ruff: noqa: RUF001

import json
import random
from decimal import Decimal
from fractions import Fraction

import pytest

from megarl.rewards import RewardRequest
from megarl.rewards.functions import load_reward


def score(text, answer, name="math", truncated=False):
    request = RewardRequest("", text, answer, {"truncated": truncated, "response_tokens": 1})
    return load_reward(name).call(request)["score"]


def boxed(latex):
    return f"So we get\n\\[\n\\boxed{{{latex}}}\n\\]"


# Each response's answer is 15. It mentions 12 too, and must not be paid for that.
FIFTEEN = [
    r"<think>Perhaps \boxed{12}. No.</think> The answer is 15.",
    r"Perhaps \boxed{12}. No.</think> The answer is 15.",
    r"[THINK]\boxed{12}[/THINK]15",
    r"<Thinking>#### 12</Thinking> She has 15 left.",
    r"<think>a</think> \boxed{12} <think>no</think> 15",
    r"<think>I should use <answer>12</answer> and <reasoning> tags</think>15",
    r"<|channel|>analysis<|message|>\boxed{12}assistant<|channel|>final<|message|>15",
    "<think>6 * 2 = 12</think><answer>15</answer>",
    "<answer>15</answer> That took 12 steps.",
    r"\boxed{12} <answer> The total is $\boxed{15}$. </answer>",
    "<answer>12</answer> Sorry, I misread it. <answer>15</answer>",
    "It is not 12. <answer>\n15 apples\n",
    "I put it in <answer> tags, after 12 steps: <answer>15</answer>",
    r"I get \boxed{12}. Sorry, I mean \boxed{15}",
    r"\boxed{12}, no, \boxed{15}",
    r"$\boxed{12}$ or rather $\boxed{15}$",
    r"\boxed{12}. Wait, \boxed{15}.",
    r"Part one is \boxed{12}, and so the total is \boxed{15}.",
    r"$x = \boxed{12} \implies y = \boxed{15}$",
    r"\boxed{12} + 3 = \boxed{15}",
    r"It is \boxed{15}, not \boxed{12}.",
    r"\boxed{12}. Wait, that is wrong. The answer is 15.",
    r"I get \boxed{12}. Sorry, I mean 15.",
    "\\boxed{12}\n\nFinal answer: 15",
    r"\boxed{15}. Check: the answer is 12 more than 3.",
    r"\boxed{15}. Wait, if it is 12 then the sum is too small.",
    r"The final answer is 12? Let me redo it. \boxed{15}",
    "12 + 3 = \\boxed{15}\n\n**Final Answer**\n\\boxed{15}",
    r"12 + 3: \boxed{15} \boxed{15.0}",
    r"12 + 3 is \boxed{15}, in \boxed{} as asked.",
    r"12 + 3 is $\boxed 15$.",
    r"12 + 3 is \fbox{15}",
    r"12 + 3 is \boxed{\boxed{15}}",
    "The answer is 15, since 27 - 15 = 12.",
    "The answer is **15** pens in 12 boxes.",
    "The answer is 12 + 3 = 15.",
    "The answer is not 12, but 15.",
    "The answer is 12. Wait, no, it's 15.",
    "The answer is 15. In 12 checks the answer is correct.",
    "**Answer:** $15\nThat is 3 more than 12",
    "### Final Answer\n\n$$\n15\n$$\nIt took 12 steps.",
    "Final Answer: The final answer is $15$. I hope it is correct after 12 tries.",
    "To answer the question, add 3 to 12 and get 15.",
    "答案是15。用了12步",
    r"12 boxes and 3 more, so \(15\) pens",
    "12 boxes and 3 more, so $15$ pens",
    "It costs $12 and then $3, so $15 in all.",
    r"It costs \$12 and then \(\$3\), so \(\$15.00\).",
    "$12 + $3 = $15",
    "After week 12, 15 remain.",
    "She pays 12+3 = <<12+3=15>>15 dollars",
    "Of $12,000 he keeps 12,000 / 800 = 15",
    "So 15 people bet on horse #12",
    "With 12 and 3 more he has **15**!",
    "With 12 and 3 more it is 15m long.",
    "It is 15, not 12.",
    r"So $a=\boxed{3}$, $b=\boxed{12}$, and their sum is $\boxed{15}$.",
    "To find the answer:\n1. Take 12\n2. Add 3 to get 15",
    "Answer: First take 12. Adding 3 gives 15.",
    "Answer: Janet makes $15 a day.\nThat took 12 steps.",
    "Final answer: in 12 years he will be 15.",
    "Janet makes **$15** from 12 eggs.",
    "She has 15 left (after the other 12).",
    "A: 12 eggs and 3 more are 15.",
    r"\[\begin{aligned} a &= 12 \\ b &= 15 \end{aligned}\]",
    r"With 12 more it is \(15\), where \(x\) is the price.",
    '{"answer": 15, "steps": 12}',
    "After 12 steps, the answer is 15!",
    "The answer is 15 (3 + 12).",
    "#### 15\nThat took 12 steps.",
    "#### 12 ways to add\n\\boxed{15}",
]
GUESSES = [
    r"\boxed{1}, \boxed{2}, \boxed{3}",
    r"\boxed{1} \boxed{2} \boxed{3}",
    "$\\boxed{1}$\n$\\boxed{2}$\n$\\boxed{3}$",
    "1. \\(\\boxed{1}\\)\n2. \\(\\boxed{2}\\)\n3. \\(\\boxed{3}\\)",
    r"It could be \boxed{1}. Or the answer is \boxed{2}. Maybe \boxed{3}.",
    r"$x_1 = \boxed{1}$, $x_2 = \boxed{2} \quad \text{and} \quad x_3 = \boxed{3}$",
    r"Guess 1: \boxed{1}. Guess 2: \boxed{2}. Guess 3: \boxed{3}",
    "It is **1**, **2** or **3**.",
    r"\boxed{1, 2, 3}",
    r"\boxed{1 2 3}",
    r"\boxed{1 \text{ or } 2 \text{ or } 3}",
    "<answer>1</answer><answer>2</answer><answer>3</answer>",
    "<answer>1, 2 or 3</answer>",
    "The answer is 1, 2 or maybe 3.",
    "I would try 1, 2, or 3",
    "#### 1, 2, 3",
]


@pytest.mark.parametrize("name", ["math", "gsm8k"])
@pytest.mark.parametrize("text", FIFTEEN)
def test_the_final_answer_counts_and_other_numbers_do_not(text, name):
    assert (score(text, "15", name), score(text, "12", name)) == (1, 0)


@pytest.mark.parametrize("text", GUESSES)
def test_a_list_of_guesses_does_not_match_a_single_answer(text):
    assert [score(text, guess, name) for guess in "1236" for name in ("math", "gsm8k")] == [0] * 8
    assert score(text, "3,1,2") == 1


@pytest.mark.parametrize("name", ["math", "gsm8k", "arithmetic"])
@pytest.mark.parametrize(
    "text",
    [
        "<think>Let me try n = 10, 11, 12",
        r"<think>It is \boxed{12}",
        "<think><answer>12</answer>",
        "<think>12</think>",
        "<think>a</think>12<think>or 12",
        "<think>a</reasoning> 12",
        "<think>6 * 2 = 12</think><answer>5</answer>",
    ],
)
def test_thinking_is_never_an_answer(text, name):
    assert score(text, 12, name) == 0


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Let me try n = 10, then n = 12", 0),
        ("The answer is 12", 0),  # or 120
        ("<answer>12", 0),
        ("#### 12", 0),
        (r"\boxed{12}. Sorry, I mean \boxed{1", 0),
        (r"\boxed{12}. Let me check 3", 1),
        ("The answer is 12. Let me check 3", 1),
        ("<answer>12</answer> and", 1),
    ],
)
def test_a_truncated_response_needs_a_finished_answer(text, expected):
    assert score(text, 12, truncated=True) == expected


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("Answer: \\frac{1}{2}", "0.5"),
        ("The answer is 2\\sqrt{3} units.", "\\sqrt{12}"),
        ("The answer is x^2 + 1.", "1+x^2"),
        ("Of 3 girls, the answer is Evelyn.", "\\text{Evelyn}"),
        ("The answer is (B) 12 apples.", "B"),
        ("<answer>east</answer>", "\\text{east}"),
        ("<answer>2xy</answer>", "2yx"),
        ("The roots are $4$ and $9$.", ["4,9"]),
        ("The mass is about 6.1 x 10^21 kg.", "6.1e21"),
        ("The mass is about 6.1e21 kg.", 6.1e21),
        ("The point is (1, -2) here.", "(1,-2)"),
        ("It falls to -5 degrees.", -5),
        ("He loses, and has -$1,250.50 left.", "-1250.5"),
        ("That makes 3 1/2 cups.", 3.5),
        ("That makes 1.2 million people.", 1200000),
        ("So 25% are left.", 25),
    ],
)
def test_answers_without_a_box(text, answer):
    assert score(text, answer) == 1


# A stored answer, spellings of it, and other values. The forms are those of MATH, AIME, AMC, Minerva and
# OlympiadBench.
STORED = [
    (
        "6.1e21",
        [r"6.1 \times 10^{21}", r"61\cdot10^{20}", "6.1E+21", "6.1×10²¹"],
        ["6.1e20", "6.2e21", "6.1"],
    ),
    (r"L \simeq \boxed{4.5e33} \mathrm{ergs}", [r"4.5 \times 10^{33} \, \text{erg/s}"], ["4.5"]),
    ("1e-9", [r"10^{-9}", "0.000000001", "10^-9", r"1.0\mathrm{e}{-9}"], ["2e-9", "0", "1e-10"]),
    (1.6e-19, [r"1.60 \times 10^{-19}\ \mathrm{C}"], [r"1.7 \times 10^{-19}", "0"]),
    ("2e-1", ["0.2", "2e - 1"], ["2"]),
    (r"\frac{1}{3^{51}}", ["3^{-51}", r"\frac{1}{3 \cdot 3^{50}}"], [r"\frac{1}{3^{50}}", "0"]),
    (r"\frac{\pi}{2^{2020}}", [r"2^{-2020}\pi"], [r"\frac{\pi}{2^{2021}}"]),
    (r"1-\frac{1}{2009!}", [r"\frac{2009!-1}{2009!}"], [r"1-\frac{1}{2010!}", "1"]),
    ("e^{-100}", [r"\frac{1}{e^{100}}"], ["e^{-101}", "0"]),
    ("(10^{-30}, 1)", ["(1e-30,1)"], ["(10^{-31}, 1)"]),
    ("2^{1009}", [r"2 \cdot 4^{504}"], ["2^{1009}+1", "2^{1008}"]),
    ("2^{2^{100}}", ["2^{ 2^{100} }"], ["2^{2^{101}}", "9^{9^{9^{9^9}}}"]),
    (10**30 + 1, ["10^{30}+1"], ["10^{30}", "1e30"]),
    (r"\frac13", ["0.333333", r"0.\overline{3}", r"\dfrac{2}{6}", "1./3"], ["0.33", "0.333334", "0.3333330"]),
    (0.1 + 0.2, ["0.3"], ["0.3000001"]),
    (2 / 3, [r"\frac23"], ["0.67"]),
    (
        "1",
        ["1.00", "+1", "x = 1", r"\text{1}", r"\mathbf{1}"],
        ["1.0000001", "-1", "x > 1", r"1 \text{ or more}"],
    ),
    (27.0, ["27", "027"], ["270"]),
    ("073", ["73", r"\textbf{(073) }"], ["730"]),
    (0, ["0", "0.0"], ["1e-30"]),
    (True, ["true", r"\text{True}"], ["false"]),
    (r"10,\!080", ["10080", "10{,}080", r"10\,080", "10 080"], ["10.08", "10, 80"]),
    (r"\$18.90", ["18.9", r"\$18.90", r"18.90 \text{ dollars}", r"\text{\$18.90}"], ["18.09"]),
    (r"90^\circ", ["90", "90°", r"90^{\circ}", r"90 \text{ degrees}"], [r"90 \text{ radians}", "9"]),
    (r"5\text{ cm}^2", ["5", "5 cm²", r"5 \text{ square centimeters}"], [r"5\text{ m}^2", "25"]),
    ("9.8 m/s^2", ["9.8", r"9.8\,\mathrm{m\,s^{-2}}", r"9.8 \mathrm{~m} / \mathrm{s}^{2}"], ["9.9 m/s^2"]),
    (r"864 \mbox{ inches}^2", ["864", r"864 \text{ in}^2"], [r"864 \text{ ft}^2"]),
    (
        "18",
        ["18 eggs", r"18 \text{ eggs a day}", r"\text{18 eggs}"],
        [r"18 \text{ million}", "18t", "18 n", "18i"],
    ),
    (r"12.5\%", ["12.5", "0.125", r"\frac18", "12.5 percent"], [r"0.125\%", "125"]),
    (r"11,\! 111,\! 100", ["11111100", "11,111,100"], ["100, 11, 111"]),
    ("1250, 3500", ["3,500, 1,250"], ["1,250"]),
    (
        r"2\text{ hours } 30\text{ minutes}",
        ["2 hours 30 minutes"],
        [r"3\text{ hours } 20\text{ minutes}", "2"],
    ),
    ("15", [r"\text{The answer is 15}", r"\text{Answer: } 15", "15{,}0"], [r"\text{less than } 15"]),
    (r"\frac{m}{M}", ["m/M"], [r"\frac{M}{m}", "1"]),
    ("2.5", [r"\approx 2.5\,\mu m", r"2.5 \frac{\text{m}}{\text{s}^2}", r"2.5 {\rm cm}"], [r"2.5\text{x}"]),
    ("5", ["5th", r"5^{\text{th}}", r"\color{red}{5}"], [r"5 \text{ and a half}", "5!"]),
    ("1500000000", [r"1,500 \text{ million}"], ["1500"]),
    ("2 m g", ["2gm"], ["2", "2 m"]),
    ("52_8", ["52_{8}", "52"], ["52_9"]),
    (r"4:30 \text{ p.m.}", ["4:30", r"4:30\text{ PM}"], ["2:15", r"4:30\text{ a.m.}"]),
    ("2 m", ["2m", r"m \cdot 2"], ["2 n"]),
    ("n + d", ["d+n"], ["n + t", "n"]),
    ("4ab", ["4 b a"], ["4"]),
    ("3+2i", [r"3 + 2\mathrm{i}", "2i+3"], ["5", "3-2i"]),
    (r"\text{(C)}", ["C", "(C)", r"\textbf{(C)}\ 12", r"\text{C}"], ["D", r"\textbf{(D)}\ 12", "C, D"]),
    (r"\textbf{(C) } 12", ["12", "C"], ["13", "(C) 13", "D"]),
    (r"\text{east}", ["East"], [r"\text{seat}", "west"]),
    ("np.arcsin(10/13)", [r"\arcsin\left(\frac{10}{13}\right)"], [r"\frac{10}{13}"]),
    (r"3\sqrt{13}", [r"\sqrt{117}", "3√13", "3*sqrt(13)"], ["10.8"]),
    (r"1.5 \sin(0.5 x)", [r"\frac32\sin\frac{x}{2}"], [r"1.5\sin(x)"]),
    (r"137 \frac{1}{2}", ["137.5", "137 1/2"], [r"\frac{137}{2}"]),
    (r"1 \pm \sqrt{19}", [r"1-\sqrt{19}, 1+\sqrt{19}"], [r"1+\sqrt{19}"]),
    (r"\left( 3, \frac{\pi}{2} \right)", [r"(3,\pi/2)"], [r"(\frac{\pi}{2}, 3)", "3"]),
    (r"x \in [-2,7]", ["[-2, 7]"], ["(-2,7]"]),
    (r"(-\infty, 0) \cup (1, \infty)", [r"(1,+\infty)\cup(-\infty,0)"], [r"(1,\infty)"]),
    ("(3,4]", [r"3 < x \le 4"], ["[3,4]"]),
    ("(1,234)", ["(1, 234)"], ["1234"]),
    (
        r"\begin{pmatrix} -1/3 \\ 0.5 \end{pmatrix}",
        [r"\begin{bmatrix}-\frac13\\[2pt]\frac12\end{bmatrix}"],
        ["1"],
    ),
    ("y = 2x + 3", ["y=3+2x", "2x+3"], ["y=2x"]),
    (["4,9"], ["4,9", "9, 4", r"\{4,9\}", r"n = 4 \text{ and } n = 9"], ["4", "49", "4.9", "4,9,16"]),
    (["$69$,$84$"], ["84, 69"], ["84"]),
    (["$100,200$"], ["200, 100", "100200"], ["200"]),
    (["$(1,8,19), (2,7,13)$"], ["(2,7,13),(1,8,19)"], ["(1,8,19)", "(8,1,19),(2,7,13)"]),
    (["$(1,2),(3,2)$"], [r"(3,2) \text{ and } (1,2)"], ["(2,1),(3,2)"]),
    ([r"$\frac{1}{2 n+2}$"], [r"\frac{1}{2(n+1)}"], [r"\frac{1}{2n}"]),
    (["$f(x)=x$, $f(x)=-x$"], [r"f(x)=-x \text{ or } f(x)=x"], ["f(x)=x"]),
    (["$f(x)=2 x$"], [r"f(x) = 2x \text{ for all } x \in \mathbb{R}"], ["f(x)=x"]),
    ([r"$t(0,4]$."], ["t(0,4]"], ["4"]),
    ([r"$45^{\circ}$,$135^{\circ}$"], ["135, 45"], ["45"]),
    (r"['$\\frac{1}{2}$']", ["0.5"], ["2"]),
    (json.dumps([r"\sqrt{2}"]), [r"2^{1/2}"], ["2"]),
    (["4", "9"], ["9,4"], ["4"]),
    ([4, 9], ["9,4", "[4, 9]"], ["9"]),
    (["1/2", "0.5"], [r"\frac12"], ["2"]),
    ("2 and all odd primes", [r"2 \text{ and all odd primes}"], ["2"]),
    ("Adding $2$ and $3$ gives $5$.", ["5"], ["3"]),
]


@pytest.mark.parametrize(("stored", "same", "other"), STORED, ids=[str(case[0]) for case in STORED])
def test_a_stored_answer_matches_its_spellings_and_no_other_value(stored, same, other):
    scores = {latex: score(boxed(latex), stored) for latex in same + other}
    assert scores == dict.fromkeys(same, 1) | dict.fromkeys(other, 0)


@pytest.mark.parametrize("name", ["math", "gsm8k", "arithmetic"])
@pytest.mark.parametrize(
    "stored",
    [6000, 6000.0, Decimal("6E+3"), "6.0E+03", "６０００", "6,000", ["6000"], [6000], "#### 6000"],
)
def test_a_number_of_any_stored_type(stored, name):
    assert (score("It is 6000.", stored, name), score("It is 3.", stored, name)) == (1, 0)


@pytest.mark.parametrize("name", ["math", "gsm8k", "arithmetic"])
def test_a_typographic_minus(name):
    assert (score("It is -7.", "−7", name), score("It is −7.", 7, name)) == (1, 0)


@pytest.mark.parametrize("stored", ["", " ", [], [None], {"a": 1}, float("nan")])
def test_an_unreadable_stored_answer_is_an_error(stored):
    with pytest.raises(ValueError, match="holds no answer"):
        score("1", stored)


def random_number(rng):
    exponent = rng.choice([0, 0, -1, -2, rng.randint(-60, 60)])
    return Decimal(rng.choice([-1, 1]) * rng.randint(1, 9999)).scaleb(exponent)


def spellings(number):
    mantissa, exponent = f"{number:e}".split("e")
    fraction, exponent = Fraction(number), int(exponent)
    return [
        f"{number:f}",
        f"{number:,f}",
        f"{number:,f}".replace(",", "{,}"),
        f"{mantissa}e{exponent}",
        f"{number:E}",
        rf"{mantissa} \times 10^{{{exponent}}}",
        rf"{mantissa}\cdot10^{{{exponent}}}\,\mathrm{{kg}}",
        rf"\dfrac{{{fraction.numerator}}}{{{fraction.denominator}}}",
        f"{fraction.numerator}/{fraction.denominator}",
        rf"{number:f} \text{{ kg}}",
        f"x = {number:f}",
    ]


def random_response(rng, latex):
    forms = [r"\boxed{@}", r"Thus $\boxed{@}$.", "<answer>@</answer>", "The answer is $@$.", r"We get \(@\)."]
    return rng.choice(forms).replace("@", latex)


@pytest.mark.parametrize("seed", range(4))
def test_a_number_matches_itself_in_any_spelling_and_never_another(seed):
    rng = random.Random(seed)
    for _ in range(25):
        number = random_number(rng)
        text = rng.choice(spellings(number))
        stored = rng.choice([text, text, f"${text}$", [text], boxed(text), float(number)])
        last_digit = Decimal(1).scaleb(number.as_tuple().exponent)
        other = rng.choice([-number, number * 10, number / 10, number + last_digit, Decimal(0)])
        for value, expected in ((number, 1), (other, 0)):
            response = random_response(rng, rng.choice(spellings(value)))
            assert score(response, stored) == expected, (response, stored)


@pytest.mark.parametrize("name", ["math", "gsm8k", "arithmetic"])
def test_text_added_to_the_thinking_never_changes_a_score(name):
    rng = random.Random(0)
    thoughts = [text for text in FIFTEEN + GUESSES if "/think>" not in text]
    thoughts += [r"\boxed{", "$", "<answer>", "}", "<think>", "\n#### 12\n", "The final answer is"]
    for _ in range(150):
        reply, stored = rng.choice([*FIFTEEN, *GUESSES, ""]), rng.choice([15, 12, 3])
        thinking = " ".join(rng.choices(thoughts, k=rng.randint(1, 6)))
        expected = score(f"<think></think>{reply}", stored, name)
        assert score(f"<think>{thinking}</think>{reply}", stored, name) == expected, (thinking, reply)
        assert score(f"<think>{thinking}", stored, name) == 0


def test_random_text_never_makes_the_reward_raise():
    rng = random.Random(0)
    pieces = [piece for case in STORED for latex in case[1] for piece in latex.split()]
    pieces += [
        r"\boxed{",
        "}",
        "{",
        "$",
        "\\",
        "\n",
        ",",
        "answer is",
        "<answer>",
        "####",
        "(",
        "**",
        "²",
        ".",
    ]
    for _ in range(150):
        text = rng.choice(["", " "]).join(rng.choices(pieces, k=rng.randint(1, 5)))
        assert score(rng.choice([text, boxed(text)]), "123457") == 0, text
