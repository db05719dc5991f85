"""The built-in rewards for maths: `gsm8k` and `math` in `scoring`, and `arithmetic` in its own module.

`scoring` grades a response in three steps:

1. `extraction` finds the response's final answer, after any thinking: in answer tags, in a `\\boxed{}` or on
   a `#### 18` line. It uses `statements` for sentences such as "The answer is 18", and `prose` to find the
   numbers and formulas in ordinary text.
2. `ground_truth` reads the data set's answer by the same rules, since it may be a whole worked solution.
3. `equivalence` decides whether the two are equal. It has `notation` rewrite both as standard LaTeX and
   `units` split off their units, and then asks math-verify.

An answer is a list of strings, called its *parts*: "x = 4 or x = 9" has two, and most answers have one. An
empty list means that there is no answer. A text that can be understood in several ways, such as `2 m` (two
metres, or a product), has several *readings*, and it is enough for one of them to match.

This file imports nothing, so that `arithmetic` can be used without loading SymPy.
"""
