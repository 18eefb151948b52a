"""`zero-shot`, and C3's LLM teacher."""

import math

import pytest

from cspbench import UserError
from cspbench.asking import TrainedRun
from cspbench.backend.model import Backend
from cspbench.backend.weights import load_pretrained
from cspbench.llm import Token
from cspbench.protocol import run
from cspbench.testing import TOY
from cspbench_methods.c3.llm_teacher import align


def column_of(prompt):
    return prompt.split()[-1]


def test_zero_shot_is_the_llm_alone(server, toy):
    server.script = lambda x: f"Here:\n```sql\nSELECT min({column_of(x)}) FROM items;\n```\nDone."
    finished = run(toy("zero-shot", llm=server.url))
    result = finished.result
    assert result.matrix["ex"][-1] == pytest.approx([100 / 3, 100, 0])
    metrics = result.metrics["em"]
    assert metrics.bwt is metrics.fwt is metrics.forgetting is None
    assert (result.cost.steps, result.cost.stored_parameters) == (0, 0)
    assert result.llm_usage.calls == len(server.asked) == 27
    assert all(x["temperature"] == 0 for x in server.asked)
    assert all("CREATE TABLE items" in x["messages"][0]["content"] for x in server.asked)

    farm = TOY.load()[0].test[0].database.path
    assert TrainedRun(finished.folder.path, llm=server.url).ask("low age", farm).rows == [(100,)]
    with pytest.raises(UserError, match="--llm"):
        TrainedRun(finished.folder.path).ask("low age", farm)


def test_zero_shot_needs_an_llm(command, toy_flags):
    refused = command("run", "zero-shot", *toy_flags)
    assert refused.status == 2 and "--llm" in refused.err


def test_c3_learns_the_llms_sql_where_it_is_right_and_gold_elsewhere(
    server, toy_steps, monkeypatch
):
    def script(prompt):
        function = "min" if column_of(prompt) == "age" else "max"
        texts = ["SELECT", f" {function}", "(", column_of(prompt), ")", "\n", "FROM", " ITEMS"]
        doubt = [{"token": " sum", "logprob": -2}]
        content = [
            {"token": x, "top_logprobs": [{"token": x, "logprob": -1}, *doubt]} for x in texts
        ]
        return {"message": {"content": "".join(texts)}, "logprobs": {"content": content}}

    server.script, lessons = script, []
    monkeypatch.setattr(Backend, "train_expert", lambda *args, **_: lessons.extend(args[2]))
    _, c3 = toy_steps("c3", llm=server.url, order=[0, 1], epochs=1, options={"threshold": 0})

    assert c3.state.teacher is None
    assert c3.counts == {"teacher_right": 12, "teacher_wrong": 24}
    assert all(x["top_logprobs"] == 5 for x in server.asked)
    assert all(x["messages"][0]["content"].count("SQL: ") == 4 for x in server.asked)
    for lesson, example in zip(lessons, TOY.load()[1].train, strict=True):
        if example.text.endswith("age"):
            assert lesson.sql == "SELECT min(age) FROM ITEMS"
            assert lesson.soft.probabilities[1].tolist() == pytest.approx([1 / math.e, math.e**-2])
        else:
            assert lesson.sql == example.sql and (lesson.soft.probabilities == 1).all()


def test_alignment_with_t5s_own_vocabulary():
    _, codec = load_pretrained("google-t5/t5-small", "cpu")
    half, quarter = math.log(0.5), math.log(0.25)
    tokens = [
        Token("SQL:", [("It", half)]),
        Token(" SELECT", [(" SELECT", half)]),  # Several pieces in T5.
        Token(" name", [(" name", half), (" zzqq", quarter), (" title", quarter)]),
        Token(" FROM", [(" zzqq", half)]),  # Nothing that T5 has.
        Token("  city", [("  city", half)]),
        Token(" WHERE", []),
        Token(" a", []),
        Token("ge", [("ge", half)]),  # One piece in T5 with the token before.
        Token(" <", [(" <", half), (" >", quarter)]),
        Token(" 3", [(" 3", half)]),
    ]
    sql = "SELECT name FROM city WHERE age < 3"
    soft = align(codec, sql, tokens)
    assert soft.tokens[:, 0].tolist() == codec.target(sql)
    doubts = [
        {codec.piece(x): p for x, p in zip(*row, strict=True) if p}
        for row in zip(soft.tokens.tolist(), soft.probabilities.tolist(), strict=True)
        if row[1][0] < 1
    ]
    assert doubts == [{" name": 0.5, " title": 0.25}, {" «": 0.5, " >": 0.25}, {" 3": 0.5}]
    assert (align(codec, "SELECT other FROM city", tokens).probabilities == 1).all()
