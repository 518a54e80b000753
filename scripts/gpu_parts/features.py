"""What an engine of the answers part may do beyond plain decoding, and the proof that it did."""

import shutil

from safetensors.numpy import load_file, save_file

from gpu_parts.wheels import ROOT

FP8_KV, NGRAM, MTP, SNAPSHOTS = "fp8-kv", "ngram", "mtp", "snapshots"
DRAFTS = 3
SETTINGS = {
    FP8_KV: {"kv_cache_dtype": "fp8"},
    NGRAM: {"speculative_config": {"method": "ngram", "num_speculative_tokens": DRAFTS}},
    MTP: {"speculative_config": {"method": "mtp", "num_speculative_tokens": DRAFTS}},
}
WRONG_EVERY = 5  # so that steps keep none, some and all of their drafts


def with_draft_layer(checkpoint, folder):
    """The tiny checkpoints' draft layers are stored apart."""
    shutil.copytree(checkpoint, folder, dirs_exist_ok=True)
    drafts = ROOT / f"tests/data/drafts/{checkpoint.name.removeprefix('tiny-')}.safetensors"
    weights = folder / "model.safetensors"
    save_file(load_file(weights) | load_file(drafts), weights)
    return folder


def draft_from(llm, texts):
    """A random model's own drafts are never right. So these come from its known texts."""

    def guess(request, count):
        so_far = request.token_ids
        text = next((text for text in texts if text[: len(so_far)] == so_far), [])
        places = range(request.computed, min(request.computed + count, len(text)))
        return [text[place] ^ (place % WRONG_EVERY == 0) for place in places]

    drafter = llm._engine._loop._stepper._scheduler.drafter
    drafter.guess = guess
    drafter._least_gain = 0


def why_unused(feature, plan, stats, repeated):
    """None if the feature played its part. `repeated` answers a prompt that was asked before."""
    if feature == FP8_KV and plan.kv_cache_dtype != "fp8":
        return f"the KV cache is {plan.kv_cache_dtype}"
    if feature in (NGRAM, MTP) and not 0 < stats.accepted_tokens < stats.draft_tokens:
        return f"{stats.accepted_tokens} of {stats.draft_tokens} drafts were accepted"
    if feature == SNAPSHOTS and not (plan.state_snapshots and repeated.cached_tokens):
        return "no snapshot was restored"
    return None
