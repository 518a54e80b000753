"""`jaxmm batch --markdown`: the files, and the pages that loop or are cut off."""

import asyncio
import json
import re
import subprocess
import sys

import numpy as np
import pytest
from markdown_it import MarkdownIt
from PIL import Image, ImageDraw

from jaxmm.batch.as_markdown import MarkdownFolder
from jaxmm.batch.blank import is_nearly_blank, says_nothing
from jaxmm.batch.defaults import request_defaults
from jaxmm.batch.doctags import to_markdown
from jaxmm.batch.files import Documents, ForMarkdown, PageRanges
from jaxmm.batch.inputs import Item, Retries
from jaxmm.batch.loops import retries_for, without_loops
from jaxmm.batch.recipes import recipe_for
from jaxmm.batch.results import Results, result
from jaxmm.batch.run import run
from tests.batch.test_batch import records, text_of
from tests.batch.test_documents import answered, fill
from tests.documents import pdf_of
from tests.support import (
    GIVEN_POOL,
    ROOT,
    SMALL,
    TINY,
    encoded,
    flags_of,
    jaxmm_in_process,
    noise,
    wait_until,
)

FLAGS = flags_of({**SMALL, **GIVEN_POOL, "max_image_tokens": 16})
PICTURE = encoded(noise(40, 40))
FULL = "A page with ink on it\n" * 4
BOX = "<loc_1><loc_2><loc_300><loc_500>"


def convert(source, folder, answers=None, *, pages="1-", retry_failed=False, out="out", **defaults):
    """Runs a job whose pages end in reverse order. Returns its folder, and what it asked for."""
    conversion = ForMarkdown(folder, Retries(0, None))
    inputs = Documents(source, "Read", defaults, pages=PageRanges.parse(pages), markdown=conversion)
    asked = []

    def answer(items, on_result):
        for item in reversed(items):
            asked.append(item.source)
            if item.file.problem:
                on_result(result(item, inputs.question(item)))
            else:
                on_result(answered(item, *(answers or {}).get(item.source, [f"On {item.source}"])))

    with Results(source.parent / f"{out}.jsonl") as results:
        markdown = MarkdownFolder(folder, results, str)
        listed = list(inputs.items())
        run(listed, inputs, results, lambda: answer, retry_failed=retry_failed, markdown=markdown)
    return markdown, sorted(asked)


def shown(path):
    """The paragraphs that a reader sees."""
    tokens = MarkdownIt().parse(path.read_text())
    inlines = [token.children for token in tokens if token.type == "inline"]
    return ["".join(each.content for each in parts if each.type == "text") for parts in inlines]


def files_in(folder):
    return {
        path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()
    }


def test_each_document_gets_a_file_with_its_pages_in_order(tmp_path):
    given = {"a/b/long.pdf": pdf_of("x" * 11), "a/é.png": PICTURE, "clip.mp4": b"", "n.txt": b""}
    convert(fill(tmp_path / "in", given), tmp_path / "md")
    assert {name: shown(path) for name, path in files_in(tmp_path / "md").items()} == {
        "a/b/long.md": [f"On a/b/long.pdf#page={number}" for number in range(1, 12)],
        "a/é.md": ["On a/é.png"],
    }


def test_documents_never_share_a_file(tmp_path):
    names = ["a.png", "a.jpg", "a.png.png", "B.png", "b.png", "c.png", "c.md/d.png"]
    convert(fill(tmp_path / "in", dict.fromkeys(names, PICTURE)), tmp_path / "md")
    assert {shown(path)[0]: name for name, path in files_in(tmp_path / "md").items()} == {
        "On a.png": "a.png.1.md",
        "On a.jpg": "a.jpg.md",
        "On a.png.png": "a.png.png.md",
        "On B.png": "B.png.1.md",
        "On b.png": "b.png.2.md",
        "On c.png": "c.png.md",
        "On c.md/d.png": "c.md/d.md",
    }


def test_a_file_keeps_its_documents_whole_name(tmp_path):
    long = "報" * 83  # 249 bytes of the 255 that a name may have
    names = ["2301.12345", "Report v1.2", "Scan.v2.PNG", f"{long}.png"]
    convert(fill(tmp_path / "in", dict.fromkeys(names, PICTURE)), tmp_path / "md")
    stems = ["2301.12345", "Report v1.2", "Scan.v2", long]
    assert files_in(tmp_path / "md").keys() == {f"{stem}.md" for stem in stems}


@pytest.mark.parametrize("other", ["2025/report.png", "2026/report.pdf"])
def test_one_job_does_not_replace_the_file_of_another(tmp_path, other):
    fill(tmp_path, {"2025/report.pdf": pdf_of("xy"), other: PICTURE})
    convert(tmp_path / "2025/report.pdf", tmp_path / "md")
    assert convert(tmp_path / other, tmp_path / "md")[0].written == 0
    assert shown(tmp_path / "md/report.md") == ["On report.pdf#page=1", "On report.pdf#page=2"]


def test_a_new_document_at_the_same_path_does_not_replace_the_file(tmp_path):
    source, folder = fill(tmp_path / "in", {"scan.pdf": pdf_of("x")}), tmp_path / "md"
    convert(source, folder, {"scan.pdf#page=1": ["January"]})
    fill(source, {"scan.pdf": pdf_of("y")})
    assert convert(source, folder, out="other")[0].unwritten == {"scan.pdf"}
    assert shown(folder / "scan.md") == ["January"]


def test_a_job_with_fewer_pages_does_not_replace_the_file(tmp_path):
    source, folder = fill(tmp_path / "in", {"a.pdf": pdf_of("xy")}), tmp_path / "md"
    convert(source, folder, pages="1")
    assert convert(source, folder, pages="2", out="other")[0].unwritten == {"a.pdf"}
    assert shown(folder / "a.md") == ["On a.pdf#page=1"]
    assert convert(source, folder, out="other")[0].written == 1


def test_a_mended_document_replaces_the_file_of_its_failure(tmp_path):
    source, folder = fill(tmp_path / "in", {"a.pdf": b"%PDF-1.4"}), tmp_path / "md"
    convert(source, folder)
    convert(fill(source, {"a.pdf": pdf_of("x")}), folder)
    assert shown(folder / "a.md") == ["On a.pdf#page=1"]


def test_a_job_carries_on_after_its_documents_alone_have_moved(tmp_path):
    convert(fill(tmp_path / "old", {"a.pdf": pdf_of("xy")}), tmp_path / "md", pages="1")
    convert((tmp_path / "old").rename(tmp_path / "new"), tmp_path / "md")
    assert shown(tmp_path / "md/a.md") == ["On a.pdf#page=1", "On a.pdf#page=2"]


def test_a_job_carries_on_after_a_move_and_an_editors_save(tmp_path):
    convert(fill(tmp_path / "old/in", {"a.pdf": pdf_of("xy")}), tmp_path / "old/md", pages="1")
    new = (tmp_path / "old").rename(tmp_path / "new")
    (new / "md/a.md").write_text((new / "md/a.md").read_text().strip(), newline="\r\n")
    assert convert(new / "in", new / "md")[1] == ["a.pdf#page=2"]
    assert shown(new / "md/a.md") == ["On a.pdf#page=1", "On a.pdf#page=2"]


def test_no_link_leads_a_file_out_of_the_folder(tmp_path):
    source = fill(tmp_path / "in", dict.fromkeys(["sub/deep/a.png", "b.png", "c.png"], PICTURE))
    outside, folder = fill(tmp_path / "outside", {"mine": b""}), tmp_path / "md"
    folder.mkdir()
    (folder / "sub").symlink_to(outside)
    (folder / "b.md").symlink_to(outside / "mine")
    (folder / ".c.md.new").symlink_to(outside / "mine")
    markdown, _ = convert(source, folder)
    assert markdown.unwritten == {"sub/deep/a.png", "b.png"}
    assert [(path.name, path.read_bytes()) for path in outside.iterdir()] == [("mine", b"")]
    assert shown(folder / "c.md") == ["On c.png"]


@pytest.mark.parametrize("edit", [lambda text: "Mine\n" + text, lambda text: text + "Mine\n"])
def test_a_users_own_or_edited_file_is_never_replaced(tmp_path, edit):
    given = {
        "own.png": PICTURE,
        "own.md": b"My notes",
        "a.pdf": pdf_of("xy"),
        "b.pdf": pdf_of("xy"),
    }
    source = fill(tmp_path / "in", given)
    assert convert(source, source, pages="1")[0].unwritten == {"own.png"}
    edited = edit((source / "a.md").read_text())
    (source / "a.md").write_text(edited)
    assert convert(source, source, pages="1")[0].unwritten == {"own.png"}  # a.md is up to date
    assert convert(source, source, pages="2")[0].unwritten == {"own.png", "a.pdf"}
    assert [(source / name).read_text() for name in ("own.md", "a.md")] == ["My notes", edited]
    assert shown(source / "b.md") == ["On b.pdf#page=1", "On b.pdf#page=2"]


def test_bad_pages_are_marked_and_redone_alone_with_more_tokens(tmp_path):
    source = fill(tmp_path / "in", {"a.pdf": pdf_of("xyz"), "<b>*x*.pdf": b"%PDF-1.4"})
    folder = tmp_path / "md"
    answers = {"a.pdf#page=1": ["Half", "length"], "a.pdf#page=3": ["So so so", "repetition"]}
    convert(source, folder, answers, max_tokens=5)
    assert shown(folder / "a.md") == [
        "jaxmm: page 1 was cut off, so its text is incomplete.",
        "Half",
        "On a.pdf#page=2",
        "jaxmm: page 3 looped, so its text is incomplete.",
        "So so so",
    ]
    assert shown(folder / "<b>*x*.md")[0].startswith("jaxmm: this file failed. <b>*x*.pdf: ")
    assert convert(source, folder, max_tokens=50)[1] == []
    _, asked = convert(source, folder, max_tokens=50, retry_failed=True)
    assert asked == ["<b>*x*.pdf", "a.pdf#page=1", "a.pdf#page=3"]
    assert shown(folder / "a.md") == [f"On a.pdf#page={number}" for number in (1, 2, 3)]


def test_a_document_that_was_taken_away_is_no_longer_a_bad_page(tmp_path):
    source = fill(tmp_path / "in", {"a.png": PICTURE, "bad.pdf": b"%PDF-1.4"})
    assert convert(source, tmp_path / "md")[0].bad_pages.total() == 1
    (source / "bad.pdf").unlink()
    assert convert(source, tmp_path / "md")[0].bad_pages.total() == 0


def test_a_page_that_is_left_out_is_no_longer_a_bad_page(tmp_path):
    source, folder = fill(tmp_path / "in", {"a.pdf": pdf_of("xy")}), tmp_path / "md"
    assert convert(source, folder, {"a.pdf#page=2": ["Half", "length"]})[0].bad_pages.total() == 1
    assert convert(source, folder, pages="1")[0].bad_pages.total() == 0


@pytest.mark.parametrize(
    ("text", "reason", "is_nothing"),
    [
        (" \n", "stop", True),
        ("<doctag>\n</doctag>", "stop", True),
        ("```markdown\n```", "stop", True),
        (f"<doctag><picture>{BOX}</picture></doctag>", "stop", False),
        (f"<doctag><text>{BOX}</text><otsl>{BOX}</otsl></doctag>", "stop", True),
        (f"<doctag><text>{BOX}7</text></doctag>", "stop", False),
        ("---\nprimary_language: en\nis_table: False\n---", "stop", True),
        ("md", "stop", False),
        ("", "length", False),
    ],
)
def test_an_answer_of_only_wrapping_says_nothing(text, reason, is_nothing):
    assert says_nothing(answered(Item("a", "id"), text, reason)) == is_nothing


def test_either_name_of_max_tokens_is_only_a_default():
    assert request_defaults(None, None, None, '{"max_completion_tokens": 9}') == {"max_tokens": 9}


def test_loop_detection_can_be_turned_off():
    given = request_defaults(None, None, None, '{"repetition_detection": {}}')

    async def ask(options):
        assert not options["repetition_detection"]
        return answered(Item("a", "id"), "so so")

    assert asyncio.run(without_loops(ask, retries_for(given, False)))


@pytest.mark.parametrize(
    "opened",
    [
        "```py\nx = 1",
        "~~~~\nx",
        "<!-- x",
        "<pre>\n<script>",
        "<?x",
        pytest.param("<!-- x\n" * 2000, id="loop"),
    ],
)
def test_a_page_cannot_hide_the_next(tmp_path, opened):
    source = fill(tmp_path / "in", {"a.pdf": pdf_of("xy")})
    convert(source, tmp_path / "md", {"a.pdf#page=1": [opened]})
    assert shown(tmp_path / "md/a.md")[-1] == "On a.pdf#page=2"


@pytest.mark.parametrize(
    ("endings", "temperatures", "kept"),
    [
        (["stop"], [0], 0),
        (["length"], [0], 0),
        (["repetition", "stop"], [0, 0.4], 1),
        (["repetition", "length", "stop"], [0, 0.4, 0.8], 2),
        (["repetition"] * 3, [0, 0.4, 0.8], 0),
        (["cells", "stop"], [0, 0], 1),
        (["repetition", "cells", "stop"], [0, 0.4, 0.4], 2),
        (["cells"] * 4, [0, 0, 0.4, 0.8], 1),
    ],
)
def test_a_loop_gets_a_bounded_number_of_tries(endings, temperatures, kept):
    asked = []

    async def ask(options):
        number = len(asked)
        asked.append(options.get("temperature", 0))
        if endings[number] == "cells":
            return answered(Item("a", "id"), f"{number} | 0 | 0", "repetition")
        return answered(Item("a", "id"), f"{number} so so", endings[number])

    record = asyncio.run(without_loops(ask, Retries(0, None)))
    assert (asked, int(text_of(record)[0]), record["tries"]) == (temperatures, kept, len(endings))


def test_a_file_that_changes_between_tries_gets_no_result():
    answers = [None, answered(Item("a", "id"), "so so", "repetition")]

    async def ask(options):
        return answers.pop()

    assert asyncio.run(without_loops(ask, Retries(0, None))) is None


@pytest.mark.parametrize(
    ("doctags", "markdown"),
    [
        (
            f"<page_header>{BOX}Acme</page_header><section_header_level_1>{BOX}Sales"
            f"</section_header_level_1><otsl>{BOX}<ched>A<ched>B<nl><fcel>x<fcel>y<nl></otsl>",
            "Acme ## Sales | A | B | |-|-| | x | y |",
        ),
        (f"<text>{BOX}One</text><text>{BOX}It was cut", "One It was cut"),
        (f"<unordered_list><list_item>{BOX}a</list_item><list_item>{BOX}b", "- a - b"),
        (f"<text>{BOX}A List<int> & 1 < 2</text>", "A List&lt;int&gt; &amp; 1 &lt; 2"),
        (f"<code>{BOX}<_C_>#include <stdio.h></code>", "``` #include <stdio.h> ```"),
        (f"{BOX}No element", "No element"),
        (f"<text>{BOX}In</text> and <b>out</b>", "In and &lt;b&gt;out&lt;/b&gt;"),
        (f"<form>{BOX}Name: Ada</form>", "Name: Ada"),
        ("", ""),
    ],
)
def test_doctags_become_markdown_and_lose_no_text(doctags, markdown):
    converted = to_markdown(f"<doctag>{doctags}")
    assert re.sub("-+", "-", " ".join(converted.split())) == markdown


@pytest.mark.parametrize(
    ("config", "tokens", "prompt"),
    [
        ({"model_type": "idefics3"}, ["<doctag>"], "Convert this page to docling."),
        ({"model_type": "idefics3"}, ["<image>"], "Transcribe this page as Markdown"),
        ({"model_type": "glm_ocr"}, [], "Text Recognition:"),
        ({"model_type": "paddleocr_vl"}, [], "OCR:"),
        ({"model_type": "lighton_ocr"}, [], ""),
        (
            {"model_type": "mistral3", "architectures": ["LightOnOcrForConditionalGeneration"]},
            [],
            "",
        ),
        ({"model_type": "mistral3"}, [], "Transcribe this page as Markdown"),
        (
            {"model_type": "mistral3", "architectures": ["LightOnOCRForConditionalGeneration"]},
            [],
            "",
        ),
    ],
)
def test_a_document_model_is_known_by_its_files(tmp_path, config, tokens, prompt):
    (tmp_path / "config.json").write_text(json.dumps(config))
    added = {"added_tokens": [{"content": token} for token in tokens]}
    (tmp_path / "tokenizer.json").write_text(json.dumps(added))
    assert recipe_for(str(tmp_path), {}).prompt.partition(",")[0] == prompt


@pytest.mark.parametrize(
    ("answer", "markdown"),
    [
        ("```markdown\n# A\n```py\nx\n```\n```\n", "# A\n```py\nx\n```"),
        ("```md\n# Cut", "# Cut"),
        ("```markdown\n# A\n```\nThat is all.", "```markdown\n# A\n```\nThat is all."),
        ("```\nx = 1\n```", "```\nx = 1\n```"),
        ("---\nprimary_language: en\nis_table: False\n---\n# A", "# A"),
        ("---\nA rule\n---", "---\nA rule\n---"),
    ],
)
def test_only_what_is_around_a_page_is_taken_off(answer, markdown):
    assert recipe_for(str(TINY), {}).to_markdown(answer) == markdown


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--extra-body", "{"], "extra.body"),
        (["--extra-body", '{"top_z": 1}'], "no request option 'top_z'"),
        (["--extra-body", '{"top_p": 7}'], "top_p must be"),
        (["--extra-body", '{"top_p": "high"}'], "top_p: Input should be a valid number"),
        (["--extra-body", '{"stream": true}'], "cannot set stream"),
        (["--extra-body", '{"n": 2}'], "one text for each page"),
        (["--extra-body", '{"max_tokens": 2}', "--max-tokens", "3"], "both --max-tokens and"),
        (["--schema", ROOT / "docs/invoice.json"], "one text for each page"),
        (["--markdown", ROOT / "README.md"], "Cannot make the folder"),
    ],
)
def test_a_wrong_flag_is_refused_before_the_engine_starts(tmp_path, flags, cause):
    source, out = ROOT / "docs/invoices.pdf", tmp_path / "out.jsonl"
    done = jaxmm_in_process("batch", TINY, source, out, "--markdown", tmp_path / "md", *flags)
    assert done.returncode and re.search(cause, " ".join(done.stderr.split()))
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["org/model", "a.png"], "OUT is needed with --markdown too"),
        ([TINY, "a.docx", "out.jsonl"], "a.docx is none of those"),
        ([TINY, "a.docx", "a.md"], "a.md will hold JSON Lines"),
        ([TINY, "a.png", "md"], "must name a folder"),
    ],
)
def test_a_mistaken_path_is_explained(tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(fill(tmp_path, {"a.png": PICTURE, "a.docx": b"PK"}))
    done = jaxmm_in_process("batch", *words, "--markdown", "md")
    assert done.returncode == 2 and cause in " ".join(done.stderr.split())


def paper(colour="white", grain=0, ink=None):
    pixels = np.asarray(Image.new("RGB", (400, 560), colour), int)
    pixels = pixels - np.random.default_rng(0).integers(0, grain + 1, pixels.shape)
    page = Image.fromarray(pixels.astype(np.uint8))
    if ink:
        ImageDraw.Draw(page).text((200, 500), "7", ink)
    return encoded(page)


def test_a_scanners_dark_edge_leaves_a_page_nearly_blank_and_two_lines_do_not():
    page = Image.new("RGB", (400, 560), "white")
    page.paste("black", (0, 0, 6, 560))
    assert is_nearly_blank(page)
    ImageDraw.Draw(page).text((20, 20), "A line of text that goes across the page\n" * 2, "black")
    assert not is_nearly_blank(page)


@pytest.mark.slow
def test_a_blank_page_is_not_shown_to_the_model_and_a_nearly_blank_one_is_short(tmp_path):
    blank = {"white.png": paper(), "scan.png": paper("ivory", 24), "empty.pdf": pdf_of([""])}
    inked = {"faint.png": paper(ink="#e0e0e0"), "yellow.png": paper(ink="yellow")}
    source, out = fill(tmp_path / "in", blank | inked), tmp_path / "out.jsonl"
    flags = ["--markdown", tmp_path / "md", "--extra-body", '{"ignore_eos": true}']
    command = "batch", TINY, source, out, *flags, *FLAGS, "--max-tokens=610"
    done = jaxmm_in_process(*command)
    assert "Pages that looked blank: 3." in done.stderr
    assert "3 answered, 0 failed, 2 cut off, 0 looped" in done.stderr
    usage = {each["file"]["name"]: each["response"]["body"]["usage"] for each in records(out)}
    tokens = {name: each["completion_tokens"] for name, each in usage.items()}
    assert tokens == dict.fromkeys(blank, 0) | dict.fromkeys(inked, 600)
    assert [shown(tmp_path / f"md/{name}.md") for name in ("white", "scan", "empty")] == [[]] * 3
    assert (tmp_path / "md/empty.md").read_text().startswith("<!-- page 1 -->\n\n<!-- blank -->")
    (source / "yellow.png").unlink()  # one page is enough
    off = {"ignore_eos": True, "repetition_detection": {}}
    jaxmm_in_process(*command, "--retry-failed", "--extra-body", json.dumps(off))
    assert records(out)[-1]["response"]["body"]["usage"]["completion_tokens"] == 610


@pytest.mark.slow
def test_a_page_of_which_the_model_says_nothing_fails_unless_it_is_nearly_blank(tmp_path):
    source = fill(tmp_path / "in", {"full.png": PICTURE, "speck.png": paper(ink="black")})
    only_the_end = {"allowed_token_ids": [0], "stop_token_ids": [0]}
    flags = ["--markdown", tmp_path / "md", "--extra-body", json.dumps(only_the_end), "--strict"]
    flags += ["--csv", tmp_path / "md/pages.csv"]  # in a folder that is yet to be made
    done = jaxmm_in_process("batch", TINY, source, tmp_path / "out.jsonl", *flags, *FLAGS)
    assert "the model wrote nothing" in (tmp_path / "md/pages.csv").read_text()
    assert done.returncode == 1 and "1 answered, 1 failed" in done.stderr
    assert "the model wrote nothing" in shown(tmp_path / "md/full.md")[0]
    assert (tmp_path / "md/speck.md").read_text().startswith("<!-- blank -->")


def scripted(source, folder, script, *flags):
    """The command, for a model that writes the script on every page."""
    extra = json.dumps({"chat_template_kwargs": {"script": script}, "stop": "<END>"})
    command = [sys.executable, "-m", "tests.serving.scripted", "batch", TINY, source]
    command += [folder.with_suffix(".jsonl"), "--markdown", folder, "--extra-body", extra]
    return list(map(str, [*command, *FLAGS, *flags]))


def finished(command):
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)


@pytest.mark.slow
def test_a_loop_is_stopped_early_and_fails_a_strict_job(tmp_path):
    source = fill(tmp_path / "in", {"a.png": PICTURE})
    command = scripted(source, tmp_path / "md", "Title. " + "This page is blank. " * 100)
    done = finished([*command, "--strict"])
    assert done.returncode == 1 and "0 answered, 0 failed, 0 cut off, 1 looped" in done.stderr
    [record] = records(tmp_path / "md.jsonl")
    assert record["tries"] == 3 and record["response"]["body"]["usage"]["completion_tokens"] < 300
    assert shown(tmp_path / "md/a.md")[0] == "jaxmm: this file looped, so its text is incomplete."
    assert finished(command).returncode == 0


@pytest.mark.slow
def test_a_table_of_equal_cells_comes_whole_through_a_kill(tmp_path):
    table = "| 0 | 0 | 0 |\n" * 20 + "The end"
    source = fill(tmp_path / "in", {"a.pdf": pdf_of([FULL] * 3), "b.pdf": pdf_of([FULL] * 2)})
    command = scripted(source, tmp_path / "md", table + "<END>", "--strict")
    out = tmp_path / "md.jsonl"
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL) as first:
        wait_until(lambda: out.exists() and out.stat().st_size, 300)
        first.kill()
    assert len(records(out)) < 5
    assert finished(command).returncode == 0
    assert {record["tries"] for record in records(out)} == {2}
    found = {name: shown(path) for name, path in files_in(tmp_path / "md").items()}
    page = table.replace("\n", "")
    assert found == {"a.md": [page] * 3, "b.md": [page] * 2}
