"""Markdown as models write it."""

COMMON = [
    "Plain *em* **strong** ***both** apart* `a*b` ``a`b`` ~~gone~~ _u_ __v w__ snake_case_name 2 * 3 * 4 \\*not\\*",
    "**Bold:** a **nested *em* here** and **`code`** and *open\nsecond line <b>&",
    "# One\n## Two\ntext\n\n---\n\n> quote\n> > deeper\n\nafter",
    "- a\n- b\n  - c\n  - d\n- e\n\nend",
    "3. first\n\n   more\n\n4. second\n   ```sh\n   ls -l # all\n\n     deeper\n   ```\n5. third\n    - inner",
    "Steps:\n1. **Do** it\n2. Done\n\n* other",
    "````md\n```\ninner\n```\n````\n~~~\n*raw*\n~~~\n```python\ndef f(x): return 'a\\'' + \"<b>\"  # 1\n```",
    "Intro\n| a | b |\n|:-:|--:|\n| `x \\| y` | **2** |",
    "[link](https://a.invalid/x_(y)) and [**b**](mailto:a@b.invalid) [no]",
    '```py\ndef f():\n    """Use:\n\n    ```\n    f()\n    ```\n    """\n```\nafter',
    "- a\n  ```py\n  x\n      ```\n  y\n  ```\n- b",
    "1. Step\n   - ```sh\n     ls\n     ```\n2. Next\n\nend",
    "Use the <br> tag, for **$5** or **$10**, in **$HOME** or **$PATH**",
    "a *b " * 20 + "and **bold**",
    "line\r\nnext\r\n\r\n- item\r\n",
]

# Each with whether it has a line of its own
FORMULAS = {
    r"$\frac{a}{b}$": False,
    r"\(\frac{a}{b}\)": False,
    r"$$\frac{a}{b}$$": True,
    r"\[ \frac{a}{b} \]": True,
}
