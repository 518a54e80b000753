"""From a folder of documents to a table, and input that changes."""

import base64
import csv
import io
import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image

from jaxmm import AsyncLLM, SamplingParams, SettingsError
from jaxmm.batch.files import Documents, PageRanges
from jaxmm.batch.inputs import Item, Question, Skipped
from jaxmm.batch.lines import Lines
from jaxmm.batch.results import Results, result
from jaxmm.batch.run import run
from jaxmm.batch.worker import Worker
from jaxmm.chat.messages import parse_prompt
from jaxmm.common import progress
from jaxmm.intake.opening import open_part
from jaxmm.media import document_decoder, image_decoder
from jaxmm.media.document import Pdf
from tests import clips
from tests.batch.test_batch import FLAGS, line, records, text_of
from tests.documents import pdf_of
from tests.isolation import faults
from tests.support import (
    DECODERS,
    ROOT,
    SHARED,
    SMALL,
    TINY,
    encoded,
    jaxmm,
    jaxmm_in_process,
    needs_shared,
    noise,
    user,
    wait_until,
)


def tiff_of(images):
    return encoded(images[0], "TIFF", save_all=True, append_images=images[1:])


def fill(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def answered(item, text, reason="stop"):
    choice = {"message": {"content": text}, "finish_reason": reason}
    return result(item, Question(item.source), 200, {"choices": [choice]})


def as_json(body):
    def as_text(media):
        if isinstance(media, Path):
            return str(media)
        return base64.b64encode(media if isinstance(media, bytes) else encoded(media)).decode()

    return json.dumps(body, default=as_text)


def echo(inputs, out, engine=None, meanwhile=lambda: None, retry_failed=False):
    """Runs a batch whose answers are its requests."""

    def answer(items, on_result):
        for item in items:
            question = inputs.question(item)
            meanwhile()
            if not question.has_changed:
                on_result(
                    result(item, question)
                    if question.problem
                    else answered(item, as_json(question.body))
                )

    with Results(out, engine) as results:
        return run(list(inputs.items()), inputs, results, lambda: answer, retry_failed=retry_failed)


def picture_in(record):
    data = json.loads(text_of(record))["messages"][-1]["content"][0]["image"]
    return Image.open(io.BytesIO(base64.b64decode(data)))


def test_every_page_and_file_is_listed_or_named_as_skipped(tmp_path):
    scans = [noise(30, 20, seed) for seed in range(3)]
    fill(tmp_path, {"elsewhere/b.png": encoded(noise(9, 9))})
    files = {
        "a.pdf": pdf_of(["1", "2"], (72, 72)),
        "scan.tif": tiff_of(scans),
        "one.tiff": tiff_of(scans[:1]),
        "moving.gif": encoded(scans[0], "GIF", save_all=True, append_images=scans[1:]),
        "c.jp2": encoded(scans[0], "JPEG2000"),
        "nameless": encoded(scans[0]),
        "clip.MOV": clips.video(clips.moving_frames(2)),
        "voice.wav": clips.wav(clips.chirps(1)),
        "notes.txt": b"BMW",
        ".hidden.png": b"",
        "cut.pdf": b"%PDF-1.4",
    }
    folder = fill(tmp_path / "in", files)
    (folder / "linked").symlink_to(tmp_path / "elsewhere")
    (folder / "loop").symlink_to(folder)
    os.mkfifo(folder / "pipe.png")
    inputs = Documents(folder, "Read.", {}, "Be exact.", dpi=100)
    skipped = {each.name for each in inputs.items() if isinstance(each, Skipped)}
    assert skipped == {"notes.txt", ".hidden.png", "loop", "pipe.png"}
    assert echo(inputs, tmp_path / "out").skipped == 4
    found = {record["custom_id"]: record for record in records(tmp_path / "out")}
    pages = {"a.pdf#page=1", "a.pdf#page=2", *(f"scan.tif#page={n}" for n in (1, 2, 3))}
    assert found.keys() == files.keys() - skipped - {"a.pdf", "scan.tif"} | pages | {"linked/b.png"}
    assert "damaged or cut short" in found["cut.pdf"]["error"]["message"]
    np.testing.assert_array_equal(picture_in(found["scan.tif#page=3"]), scans[2])
    assert picture_in(found["a.pdf#page=2"]).size == (100, 100)
    assert '"video"' in text_of(found["clip.MOV"]) and '"audio"' in text_of(found["voice.wav"])
    assert json.loads(text_of(found["c.jp2"]))["messages"][0]["content"] == "Be exact."


def test_clips_are_told_by_what_they_hold(tmp_path):
    frames = list(clips.moving_frames(4))
    files = {
        os.fsdecode(b"caf\xe9.mp4"): clips.video(frames),
        "camera.ts": clips.video(frames, format="mpegts"),
        "voice.webm": sound_in("webm", "libopus"),
        "voice.mp4": sound_in("mp4", "aac"),
        "program.ts": b"G" * 1000,
    }
    folder = fill(tmp_path / "in", files)
    assert echo(Documents(folder, "?", {}, is_local=True), tmp_path / "out").skipped == 1
    kinds = {}
    for record in records(tmp_path / "out"):
        [part] = parse_prompt(json.loads(text_of(record))["messages"]).media
        opened = open_part(part, DECODERS)
        kinds[record["source"]] = type(opened.media).__name__
    assert [kinds[name] for name in list(files)[:4]] == ["Video", "Video", "Sound", "Sound"]


def sound_in(format, codec):
    data = io.BytesIO()
    with av.open(data, "w", format) as container:
        track = container.add_stream(codec, clips.RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(clips.chirps(1)[None], "s16", "mono")
        frame.sample_rate = clips.RATE
        container.mux([*track.encode(frame), *track.encode(None)])
    return data.getvalue()


def test_a_file_that_is_named_like_a_page_is_refused(tmp_path):
    files = {"doc.pdf": pdf_of("1"), "doc.pdf#page=1": encoded(noise(9, 9))}
    with pytest.raises(SettingsError, match=r"doc\.pdf#page=1 names both a file and a page"):
        echo(Documents(fill(tmp_path / "in", files), "?", {}), tmp_path / "out")


def test_the_time_counts_from_before_the_first_answer(tmp_path, monkeypatch, capsys):
    (tmp_path / "in").write_text(line(0))
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    echo(Lines(tmp_path / "in", {}), tmp_path / "out", meanwhile=lambda: setattr(clock, "now", 7))
    assert "done in 7.0 s" in capsys.readouterr().err


def test_pages_are_selected(tmp_path):
    path = fill(tmp_path, {"a.pdf": pdf_of(list("abcdefg"))}) / "a.pdf"
    items = Documents(path, "", {}, pages=PageRanges.parse("2-3, 6-,1")).items()
    assert [item.page for item in items] == [1, 2, 3, 6, 7]
    [none] = Documents(path, "", {}, pages=PageRanges.parse("9")).items()
    assert none == ("a.pdf", "--pages selects none of its 7")
    for wrong in ("0", "3-1", "a", "", "1,,2"):
        with pytest.raises(SettingsError, match="--pages is like"):
            PageRanges.parse(wrong)


@needs_shared
def test_each_shared_pdf_gives_its_pages_or_the_cause(tmp_path):
    echo(Documents(SHARED / "media/pdf", "", {}, dpi=20), tmp_path / "out")
    found = records(tmp_path / "out")
    assert len(found) == 4 + 1 + 4 + 1 + 1 + 1
    [failure] = [record["error"]["message"] for record in found if record["error"]]
    assert failure == "libreoffice-writer-password.pdf: the PDF is locked with a password."


def test_an_old_result_for_a_tiff_is_its_first_page(tmp_path):
    folder = fill(tmp_path / "in", {"a.tif": tiff_of([noise(9, 9)] * 2)})
    inputs = Documents(folder, "What?", {})
    old = answered(Item("a.tif", next(inputs.items()).file.id), "Old.")
    (tmp_path / "out").write_text(json.dumps(old) + "\n")
    echo(inputs, tmp_path / "out", {"MODEL": "any"})
    assert [record["source"] for record in records(tmp_path / "out")] == ["a.tif", "a.tif#page=2"]


def test_a_replaced_file_is_refused_unless_it_had_failed(tmp_path):
    folder = fill(tmp_path / "in", {"a.pdf": b"x", "b.pdf": pdf_of("123")})
    inputs = Documents(folder, "", {}, dpi=10)
    out = tmp_path / "out"
    echo(inputs, out)
    failure = out.read_bytes().splitlines()[0]
    echo(inputs, out)
    assert out.read_bytes().startswith(failure)
    echo(inputs, out, retry_failed=True)
    assert out.read_bytes().splitlines()[-1] == failure and len(records(out)) == 4
    fill(folder, {"a.pdf": pdf_of("1")})
    assert echo(inputs, out).from_before == 3
    assert [record["error"] for record in records(out)] == [None] * 4
    fill(folder, {"b.pdf": pdf_of("1")})
    with pytest.raises(SettingsError, match=r"page=2, b.pdf#page=3\. The file has changed"):
        echo(inputs, out)


def test_another_model_or_cap_is_refused(tmp_path):
    (tmp_path / "in").write_text(line(0))
    inputs = Lines(tmp_path / "in", {})
    echo(inputs, tmp_path / "out", {"MODEL": "a"})
    with pytest.raises(SettingsError, match="whose MODEL was a, and now it is b"):
        echo(inputs, tmp_path / "out", {"MODEL": "b"})
    with pytest.raises(SettingsError, match="--max-image-tokens was unset, and now it is 64"):
        echo(inputs, tmp_path / "out", {"MODEL": "a", "--max-image-tokens": 64})
    with Results(tmp_path / "planned") as results:
        results.add(answered(Item("a", "1"), "") | {"max_image_tokens": 64})
        with pytest.raises(SettingsError, match="up to 64 tokens, and this plan has 32"):
            results.add(answered(Item("b", "2"), "") | {"max_image_tokens": 32})


def test_no_line_is_lost_when_the_file_is_saved_again_during_the_run(tmp_path):
    lines = [line(number) for number in range(20)]
    source = tmp_path / "in"
    source.write_text("\n".join(lines))
    lines[5] = line(5_000_000)
    echo(Lines(source, {}), tmp_path / "out", meanwhile=lambda: source.write_text("\n".join(lines)))
    asked = [json.loads(text_of(record))["messages"] for record in records(tmp_path / "out")]
    assert sorted(asked, key=str) == sorted(
        (json.loads(x)["body"]["messages"] for x in lines), key=str
    )


def test_a_file_that_changes_while_it_is_answered_is_answered_again(tmp_path):
    folder = fill(tmp_path / "in", {"a.png": encoded(noise(9, 9))})
    changes = [encoded(noise(7, 7))]
    echo(
        Documents(folder, "", {}),
        tmp_path / "out",
        meanwhile=lambda: changes and fill(folder, {"a.png": changes.pop()}),
    )
    assert [picture_in(record).size for record in records(tmp_path / "out")] == [(7, 7)]


def test_null_takes_the_default(tmp_path):
    (tmp_path / "in").write_text(line(0, tokens=None))
    inputs = Lines(tmp_path / "in", {"max_tokens": 7}, "Be brief.")
    body = inputs.question(next(inputs.items())).body
    assert (body["max_tokens"], body["messages"][0]["content"]) == (7, "Be brief.")


@pytest.mark.parametrize("where", ["end", "torn end", "middle"])
def test_zeros_from_a_power_cut_are_removed(tmp_path, where):
    (tmp_path / "in").write_text("\n".join(map(line, range(3))))
    out = tmp_path / "out"
    echo(Lines(tmp_path / "in", {}), out)
    a, b, c = out.read_bytes().splitlines(keepends=True)
    zeros = bytes(4096)
    out.write_bytes(
        {
            "end": a + b + zeros,
            "torn end": a + b + c[:40] + zeros,
            "middle": a + zeros + b[40:] + c,
        }[where]
    )
    assert echo(Lines(tmp_path / "in", {}), out).from_before == 2
    assert sorted(out.read_bytes().splitlines(keepends=True)) == sorted([a, b, c])


def test_a_link_that_cannot_be_followed_is_skipped(tmp_path):
    (tmp_path / "long").symlink_to("x" * 300)
    assert list(Documents(tmp_path, "", {}).items()) == [Skipped("long", "File name too long")]


@pytest.mark.parametrize("job", ["read_page_headers", "render_page"])
def test_a_killed_decoder_fails_that_document_alone(tmp_path, monkeypatch, job):
    folder = fill(tmp_path / "in", {"a.pdf": pdf_of("a")})
    monkeypatch.setattr(document_decoder, job, faults.be_killed)
    echo(Documents(folder, "", {}), tmp_path / "out")
    [record] = records(tmp_path / "out")
    assert "decoder was killed" in record["error"]["message"]


def test_an_image_that_kills_its_decoder_is_not_tried_for_ever(tmp_path, monkeypatch):
    inputs = Documents(fill(tmp_path, {"a.png": encoded(noise(9, 9))}), "?", {})
    monkeypatch.setattr(image_decoder, "decode", faults.be_killed)
    found = []
    with AsyncLLM(TINY, **SMALL) as llm:
        Worker(llm, "tiny").run(inputs.items(), inputs.question, found.append)
    [message] = [record["error"]["message"] for record in found]
    assert "decoder was killed" in message


def test_an_error_in_a_files_pixels_names_the_file_once(tmp_path):
    inputs = Documents(fill(tmp_path, {"a.png": encoded(noise(90, 90))[:2000]}), "?", {})
    found = []
    with AsyncLLM(TINY, **SMALL) as llm:
        Worker(llm, "tiny").run(inputs.items(), inputs.question, found.append)
    assert found[0]["error"]["message"].startswith("a.png: the image is damaged")


def test_few_drawn_pages_are_held_and_each_is_answered_as_its_pixels(tmp_path, tiny_llm):
    scans = [noise(20, 20, seed) for seed in range(40)]
    params = {"max_tokens": 30, "temperature": 0, "ignore_eos": True}
    small = {"max_image_tokens": 16}
    inputs = Documents(fill(tmp_path, {"a.tif": tiff_of(scans)}), "?", params | small)
    held, counts, found = set(), [], []

    def read(item, sizer):
        question = inputs.question(item, sizer)
        held.add(item.page)
        counts.append(len(held))
        question.page.close = lambda: held.remove(item.page)
        return question

    with AsyncLLM(TINY, **SMALL) as llm:
        Worker(llm, "tiny").run(inputs.items(), read, found.append)
    assert max(counts) <= 16 and not held
    replies = tiny_llm.chat([user(scan, "?") for scan in scans], SamplingParams(**params), **small)
    expected = {f"a.tif#page={number}": reply.text for number, reply in enumerate(replies, 1)}
    assert {record["source"]: text_of(record) for record in found} == expected


@pytest.mark.slow
def test_exit_statuses_and_the_summary(tmp_path):
    folder = fill(tmp_path / "in", {"bad.pdf": b"x", "notes.txt": b""})
    command = "batch", TINY, folder, tmp_path / "out.csv", "--prompt=?", "--max-tokens=2", *FLAGS
    done = jaxmm_in_process(*command)
    assert done.returncode == 1 and "--csv FILE writes a table" in done.stderr
    fill(folder, {"a.jp2": encoded(noise(9, 9), "JPEG2000")})
    done = jaxmm_in_process(*command)
    assert done.returncode == 0 and "Skipped notes.txt" in done.stderr
    assert "1 answered, 1 failed, 1 cut off, 1 skipped" in done.stderr
    assert jaxmm_in_process(*command, "--strict").returncode == 1
    assert "--load-format was unset" in jaxmm_in_process(*command, "--load-format=dummy").stderr


@pytest.mark.parametrize(
    "seed", [pytest.param(0, marks=pytest.mark.slow), pytest.param(1, marks=pytest.mark.matrix)]
)
def test_through_kills_and_changes_each_page_has_one_result_and_none_is_stale(
    tmp_path, tiny_llm, seed
):
    rng = random.Random(seed)
    folder = tmp_path / "in"
    out = tmp_path / "out"
    pages = {}  # by file name

    def write(name):
        count = 1 if name.endswith("png") else rng.randint(2, 8)
        images = [noise(40, 40, rng.getrandbits(32)) for _ in range(count)]
        data = tiff_of(images) if name.endswith("tif") else encoded(images[0])
        if name.endswith("pdf"):
            data = pdf_of([str(rng.random()) for _ in images], (72, 72))
            images = [Pdf(data, DECODERS).page(index).at_dpi(40) for index in range(count)]
        fill(folder, {name: data})
        pages[name] = images

    for number in range(24):
        write(f"{number}.{('png', 'pdf', 'tif')[number % 3]}")
    command = ["batch", TINY, folder, out, "--prompt=?", "--dpi=40", "--max-tokens=40", *FLAGS]
    command += ["--max-image-tokens=16"]
    out.touch()
    kills = 3
    while True:
        enough = out.read_bytes().count(b"\n") + rng.randint(1, 12)
        arguments = [sys.executable, "-m", "jaxmm", *command]
        with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as job:
            if kills:
                wait_until(
                    lambda n=enough: out.read_bytes().count(b"\n") >= n or job.poll() is not None,
                    300,
                )
                if job.poll() is None:
                    write(rng.choice(list(pages)))
                    job.kill()
                    write(rng.choice([record["file"]["name"] for record in records(out)]))
                    kills -= 1
            said = job.communicate()[1]
        if job.returncode == 0:
            break
        if job.returncode > 0:  # the user deletes the results that it names
            named = {name.split("#")[0] for name in re.findall(r"\d+\.(?:png|pdf|tif)\S*", said)}
            assert named, said
            kept = [each for each in records(out) if each["file"]["name"] not in named]
            out.write_text("".join(json.dumps(each) + "\n" for each in kept))

    sources = {
        name if name.endswith("png") else f"{name}#page={number}": image
        for name, images in pages.items()
        for number, image in enumerate(images, 1)
    }
    params = SamplingParams(max_tokens=40, temperature=0)
    replies = tiny_llm.chat([user(x, "?") for x in sources.values()], params, max_image_tokens=16)
    expected = [(source, reply.text) for source, reply in zip(sources, replies, strict=True)]
    assert kills == 0
    assert sorted((each["source"], text_of(each)) for each in records(out)) == sorted(expected)


@pytest.mark.matrix
def test_the_readmes_invoices_with_real_weights(tmp_path, smolvlm):
    done = jaxmm(
        *("batch", "docs/invoices.pdf", tmp_path / "out", "--csv", tmp_path / "t.csv"),
        *("--schema", ROOT / "docs/invoice.json", "--max-image-tokens=320", "--temperature=0"),
        "--prompt=Who is this invoice from, and what is its total?",
    )
    assert done.returncode == 0, done.stderr
    with (tmp_path / "t.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    print(rows)
    assert [float(row["total"]) for row in rows] == [128.5, 74.2, 960]
