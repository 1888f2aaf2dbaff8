import pytest

from harness.terminal import printable


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("\x1b[2Jgone\x07", r"\x1b[2Jgone\x07"),
        ("\x9b2J\x00\x7f", r"\x9b2J\x00\x7f"),
        ("::set-output name=a::b", ": :set-output name=a::b"),
        ("one\n \t\u3000::error::two", "one\n \t\u3000: :error::two"),
        (":::error", ": ::error"),
        ("one\r::error::two", r"one\r::error::two"),
        ("see ##[error]x and ##vso[task.x]", "see ## [error]x and ## vso[task.x]"),
        ("half \ud83d", r"half \ud83d"),
        ("\u202eright\u2028", r"\u202eright\u2028"),
        ("saved on Windows\r\n", "saved on Windows\n"),
        ("微调\té 🙂\ntest_a.py::test_b", "微调\té 🙂\ntest_a.py::test_b"),
    ],
)
def test_text_cannot_command_a_terminal_or_a_runner(text, shown):
    assert printable(text) == shown
    assert printable(shown) == shown
