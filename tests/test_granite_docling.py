"""granite-docling with its published weights, against transformers and for Docling's client."""

import json
import os
import subprocess

import pytest

from jaxmm import LLM, SamplingParams
from tests.support import DATA, expected_cases, flags_of, serving
from tests.test_reference import assert_matches, page_bytes

SETTINGS = {"dtype": "float32", "max_num_seqs": 1, "max_num_batched_tokens": 256}
# It runs in Docling's own environment. Only the address and the patience are ours.
DOCLING_CLIENT = """
import json, sys
from docling.datamodel.base_models import InputFormat
from docling.datamodel.pipeline_options import VlmConvertOptions, VlmPipelineOptions
from docling.datamodel.vlm_engine_options import ApiVlmEngineOptions
from docling.document_converter import DocumentConverter, ImageFormatOption
from docling.pipeline.vlm_pipeline import VlmPipeline

url, page = sys.argv[1:]
engine = ApiVlmEngineOptions(url=url, timeout=900)
preset = VlmConvertOptions.from_preset("granite_docling", engine_options=engine)
options = VlmPipelineOptions(vlm_options=preset, enable_remote_services=True)
as_image = ImageFormatOption(pipeline_cls=VlmPipeline, pipeline_options=options)
result = DocumentConverter(format_options={InputFormat.IMAGE: as_image}).convert(page)
print(json.dumps([result.status.value, result.document.export_to_markdown()]))
"""


@pytest.mark.matrix
def test_a_page_has_transformers_tokens_and_keeps_its_markup(granite_docling, record_property):
    case = expected_cases(DATA / "granite-docling.json")["page"]
    pool = 16 * page_bytes(granite_docling)
    with LLM(granite_docling, **SETTINGS, max_model_len=1024, kv_cache_memory_bytes=pool) as llm:
        reply = llm.chat(
            case["messages"], SamplingParams(max_tokens=8192, temperature=0, logprobs=0)
        )
    assert reply.prompt_token_ids == case["prompt_ids"]
    assert_matches(reply, case, record_property)
    assert reply.text + "<|end_of_text|>" == case["text"] and "<fcel>120<nl>" in reply.text


@pytest.mark.matrix
@pytest.mark.skipif("JAXMM_DOCLING" not in os.environ, reason="JAXMM_DOCLING is not set")
def test_docling_converts_a_page_with_its_own_preset(granite_docling, tmp_path):
    with serving(tmp_path / "log", granite_docling, *flags_of(SETTINGS)) as server:
        python = f"{os.environ['JAXMM_DOCLING']}/bin/python"
        arguments = [f"{server.url}/v1/chat/completions", DATA / "page.png"]
        done = subprocess.run(
            [python, "-I", "-c", DOCLING_CLIENT, *arguments], capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr
    status, markdown = json.loads(done.stdout)
    assert status == "success"
    assert markdown.startswith("## Harvest report\n\nThe orchard gave more fruit than last year.")
    assert "|Apples|120|\n|Pears|45|" in markdown.replace(" ", "")
