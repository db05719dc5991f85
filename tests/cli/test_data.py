import json
import subprocess
import sys

from megarl.cli.data import data


def test_json_holds_every_row(tmp_path, capsys):
    path = tmp_path / "a.csv"
    path.write_text("q,answer,loss_multiplier\n二,4.0,\nb,,0\n", encoding="utf-8")
    data(str(path), ["data.prompt_key=q"], json=True)
    assert json.loads(capsys.readouterr().out) == {
        "rows": [
            {"messages": [{"role": "user", "content": "二"}], "answer": "4", "loss_multiplier": 1.0},
            {"messages": [{"role": "user", "content": "b"}], "answer": "", "loss_multiplier": 0.0},
        ]
    }


def test_the_view_is_short_and_shows_text_literally(tmp_path, capsys):
    path = tmp_path / "a.jsonl"
    path.write_text((json.dumps({"prompt": "[red]二[/x] \x1b[2J", "answer": "x" * 9000 + "!"}) + "\n") * 5)
    data(str(path))
    out = capsys.readouterr().out
    assert out.startswith("prompts: 5 (0 without an answer, 0 with loss_multiplier 0)\ndata sources: a (5)\n")
    assert out.count("user: [red]二[/x] \\x1b[2J\n") == out.count("x!\n") == 3
    assert len(out) < 1500


def test_reading_prompts_imports_nothing_heavy():
    script = (
        "import sys; from megarl.cli.data import data; data('arithmetic:train');"
        "assert not {'torch', 'transformers', 'datasets', 'ray'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_columns_and_duplicates_are_reported(tmp_path, capsys):
    path = tmp_path / "a.csv"
    path.write_text("problem,solution,answer\na,x,1\nb,x,2\na,y,1\nb,x,3\n")
    findings = (
        "columns: the prompt from 'problem', the answer from 'answer'\n"
        "duplicates: 2 (1 with another answer); prompt 4 repeats prompt 2\n"
    )
    data(str(path))
    assert findings in capsys.readouterr().out
    data(str(path), json=True)
    assert capsys.readouterr().err == findings
