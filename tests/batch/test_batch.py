import json
import subprocess
import sys

import pytest

from jaxmm import SamplingParams, SettingsError
from jaxmm.batch.inputs import Item, Question
from jaxmm.batch.lines import Lines
from jaxmm.batch.results import Results, result
from tests.support import (
    HOUSE,
    SMALL,
    TINY,
    encoded,
    flags_of,
    jaxmm,
    jaxmm_in_process,
    noise,
    user,
    wait_until,
)

FLAGS = [*flags_of(SMALL), "--temperature=0"]


def line(number, tokens=4):
    body = {
        "model": "any",
        "messages": user(f"Nº {number}"),
        "max_tokens": tokens,
        "ignore_eos": True,
    }
    record = {
        "custom_id": f"r{number}",
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": body,
    }
    return json.dumps(record, ensure_ascii=False)


def records(path):
    return [json.loads(text) for text in path.read_bytes().splitlines()]


def text_of(record):
    return record["response"]["body"]["choices"][0]["message"]["content"]


def assert_whole(out, tiny_llm, count, tokens):
    found = {record["custom_id"]: text_of(record) for record in records(out)}
    params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
    expected = tiny_llm.chat([user(f"Nº {number}") for number in range(count)], params)
    assert len(records(out)) == count
    assert found == {f"r{number}": reply.text for number, reply in enumerate(expected)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_files_are_read_as_people_save_them(tmp_path, encoding, ending):
    (tmp_path / "in").write_bytes(ending.join([line(0), "", "  ", line(1)]).encode(encoding))
    inputs = Lines(tmp_path / "in", {})
    found = {item.source: inputs.question(item).body["messages"] for item in inputs.items()}
    assert found == {"line 1": user("Nº 0"), "line 4": user("Nº 1")}


@pytest.mark.parametrize(
    ("encoding", "damage"),
    [("utf-8", b"\xff"), ("utf-16-le", b"\x00\xd8"), ("utf-16-be", b"\xd8\x00")],
)
def test_a_line_with_damaged_bytes_fails_alone(tmp_path, encoding, damage):
    data = ("\ufeff" + "\n".join(map(line, range(3)))).encode(encoding)
    (tmp_path / "in").write_bytes(data.replace("º 1".encode(encoding), damage))
    inputs = Lines(tmp_path / "in", {})
    first, damaged, last = (inputs.question(item) for item in inputs.items())
    assert f"not JSON in {encoding.upper()}" in damaged.problem
    assert first.body["messages"] == user("Nº 0")
    assert last.body["messages"] == user("Nº 2")


def test_bad_lines_are_reported_and_the_rest_answered(tmp_path):
    completion = {"custom_id": 7, "url": "/v1/completions", "body": {"prompt": "a"}}
    by_path = {"messages": user({"url": str(HOUSE)})}
    last = completion, {"body": {"messages": user("a"), "n": "two"}}, {"body": by_path}
    bad = [b"{", b"[]", b'"\xff"', b'{"url": "/v1/moderations"}', line(1, tokens=0).encode()]
    (tmp_path / "in").write_bytes(
        b"\n".join([line(0).encode(), *bad, *(json.dumps(each).encode() for each in last)])
    )
    done = jaxmm("batch", TINY, tmp_path / "in", tmp_path / "out", *FLAGS)
    found = {record["source"]: record for record in records(tmp_path / "out")}
    statuses = [(found[f"line {n}"]["response"] or {}).get("status_code") for n in range(1, 8)]
    assert (done.returncode, statuses) == (0, [200, None, None, None, None, 400, 200])
    assert "line 6: max_tokens must be" in done.stderr and "9 results" in done.stderr
    assert found["line 8"]["response"]["body"]["error"]["param"] == "n"
    assert "must be an http" in found["line 9"]["error"]["message"]
    assert found["line 7"]["custom_id"] == 7 and found["line 7"]["format_version"] == 1


def test_a_folder_of_images(tmp_path, tiny_llm):
    (tmp_path / "in/deep").mkdir(parents=True)
    files = {"a.PNG": encoded(noise(40, 40)), "deep/b.jpg": encoded(noise(50, 9), "JPEG")}
    for name, data in {**files, "cut.png": b"", "._a.png": b"", "notes.txt": b""}.items():
        (tmp_path / "in" / name).write_bytes(data)
    command = "batch", TINY, tmp_path / "in", tmp_path / "out", "--max-tokens=5", *FLAGS
    assert jaxmm_in_process(*command, "--prompt=What?").returncode == 0
    found = {record["custom_id"]: record for record in records(tmp_path / "out")}
    assert (
        found.keys() == {*files, "cut.png"}
        and "not a readable" in found["cut.png"]["error"]["message"]
    )
    for name, data in files.items():
        assert (
            text_of(found[name])
            == tiny_llm.chat(user(data, "What?"), SamplingParams(max_tokens=5, temperature=0)).text
        )
    other = jaxmm_in_process(*command, "--prompt=Why?")
    assert other.returncode == 2 and other.stderr.count("The request has changed") == 1
    assert "--prompt" in other.stderr


@pytest.mark.slow
def test_after_a_kill_nothing_is_lost_or_repeated(tmp_path, tiny_llm):
    source, out = tmp_path / "in", tmp_path / "out"
    source.write_text("\n".join(line(number, 60) for number in range(150)))
    command = ["batch", TINY, source, out, *FLAGS]
    with subprocess.Popen([sys.executable, "-m", "jaxmm", *command]) as first:
        wait_until(lambda: out.exists() and out.read_bytes().count(b"\n") >= 10, 300)
        first.kill()
    kept = out.read_bytes()[:-20]  # as if the kill had come in the middle of a line
    out.write_bytes(kept)
    assert kept.count(b"\n") < 150 and jaxmm_in_process(*command).returncode == 0
    assert out.read_bytes().startswith(kept[: kept.rindex(b"\n")])
    assert_whole(out, tiny_llm, 150, 60)
    assert "Loading" not in jaxmm_in_process(*command).stderr


def test_results_of_version_1_are_read_and_other_files_are_left_alone(tmp_path):
    out = tmp_path / "out"
    out.write_text('{"id": "batch_req_1", "error": null, "source": "line 1", "format_version": 1}')
    with Results(out) as results:
        items = [Item("line 1", "batch_req_1"), Item("line 2", "batch_req_2")]
        assert list(results.pending(items)) == items[1:]
        assert [results.add(result(item, Question("x", problem="no"))) for item in items] == [
            False,
            True,
        ]
        with pytest.raises(SettingsError, match="Another run"):
            Results(out)
    assert len(records(out)) == 2
    out.write_text(line(0))
    with pytest.raises(SettingsError, match="not a batch result"):
        Results(out)
    assert out.read_text() == line(0)
