"""Qwen3.5's draft layer, which guesses the token after next.

Its input for a token joins that token's embedding with the decoder's final hidden state for the
token before, whose position it takes. So its keys lie one place behind the decoder's, and a first
token has none. Its own output stands in for that hidden state when it guesses further ahead.

It only guesses: whatever it computes, a request's tokens are the decoder's. So it does no harm that
its last key in a shared page is that of whichever request wrote there last.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmm.common.units import PAGE
from jaxmm.errors import SettingsError
from jaxmm.model_files.folder import MANIFEST, ModelFolder
from jaxmm.models.attention import Attention
from jaxmm.models.decoder_layer import DecoderLayer, rms_norm
from jaxmm.models.layers import Linear
from jaxmm.models.repeat import Repeater
from jaxmm.models.spec import AttentionSpec, DecoderSpec
from jaxmm.models.step import CacheSpec, Tokens
from jaxmm.models.weights import Scope
from jaxmm.ops.calls import Cache, Ops
from jaxmm.ops.layout import indices, owners
from jaxmm.ops.recent import RecentInputs

if TYPE_CHECKING:
    from jaxmm.models.decoder import Decoder


class DraftLayer(nnx.Module):
    """It is never quantised: checkpoints differ in whether they say what they did to it."""

    def __init__(self, scope: Scope, spec: DecoderSpec) -> None:
        layer = next(each for each in spec.layers if isinstance(each.mixer, AttentionSpec))
        self.embedding_norm = rms_norm(scope / "pre_fc_norm_embedding", layer.norm, spec.width)
        self.hidden_norm = rms_norm(scope / "pre_fc_norm_hidden", layer.norm, spec.width)
        self.join = Linear.stored(scope / "fc", 2 * spec.width, spec.width, bias=False)
        self.layer = DecoderLayer(scope / "layers" / 0, layer, spec.width)
        self.norm = rms_norm(scope / "norm", spec.final_norm, spec.width)
        last_hidden = CacheSpec("request", (1, spec.width), scope.dtype, None)
        last_position = CacheSpec("request", (1, 3), jnp.float32, None)
        self.caches = (*self.layer.mixer.caches, last_hidden, last_position)

    def follow(
        self, ops: Ops, tokens: Tokens, embeddings: Array, hidden: Array, caches: list[Array]
    ) -> list[Cache]:
        """Writes its keys and values for a step that the decoder has computed. It needs no more."""
        attention = self.layer.mixer
        assert isinstance(attention, Attention)
        pages, last_hidden, last_position = caches
        hiddens = RecentInputs.after(last_hidden, hidden, tokens.states)
        positions = RecentInputs.after(last_position, tokens.positions.T, tokens.states)
        x, _ = self.layer.mixer_norm(ops, self._input(ops, embeddings, hiddens.earlier(1)), None)
        cos_sin = self.layer.spec.rotary(positions.earlier(1).T, tokens.long_context)
        _, pages = attention.write(ops, x, _slots_before(tokens), cos_sin, pages)
        return [pages, ops.remember(hiddens, last_hidden), ops.remember(positions, last_position)]

    def guess(
        self, ops: Ops, decoder: "Decoder", tokens: Tokens, caches: list[Array]
    ) -> tuple[Array, list[Array]]:
        """For a step with drafts: the token ids with its guesses in them, and the caches.

        It takes and returns all of the decoder's, whose embedding and output layer it shares.
        `follow` replaces the keys that it writes.
        """
        *others, pages, last_hidden, last_position = caches
        positions = RecentInputs.after(last_position, tokens.positions.T, tokens.states)
        tokens = tokens._replace(positions=positions.earlier(1).T)
        starts = tokens.batch.query_starts[:-1]
        ends = tokens.batch.query_starts[1:]
        turns = ops.drafts
        ops = replace(ops, live=tokens.batch.num_decodes, drafts=0)
        repeat = Repeater(ops)
        ids = tokens.ids
        hidden = last_hidden[tokens.states.slots, 0]
        for turn in range(turns):
            one_each = _one_each(tokens._replace(ids=ids), jnp.minimum(starts + turn, ends - 1))
            x = self._input(ops, decoder.embed(ops, one_each.ids), hidden)
            cos_sin = self.layer.spec.rotary(one_each.positions, one_each.long_context)
            x, residual, [pages] = repeat(self.layer, x, None, one_each, cos_sin, [pages])
            hidden, _ = self.norm(ops, x, residual)
            guesses = jnp.argmax(decoder.logits(ops, hidden), axis=-1)
            rows = starts + turn + 1
            ids = ids.at[jnp.where(rows < ends, rows, len(ids))].set(guesses, mode="drop")
        return ids, [*others, pages, last_hidden, last_position]

    def _input(self, ops: Ops, embeddings: Array, hidden: Array) -> Array:
        embeddings, _ = self.embedding_norm(ops, embeddings, None)
        hidden, _ = self.hidden_norm(ops, hidden, None)
        return self.join(ops, jnp.concat([embeddings, hidden], axis=1))


def require_draft_layer(folder: ModelFolder) -> None:
    config = folder.read("config.json")
    text = config.get("text_config") or config
    layers = text.get("mtp_num_hidden_layers", 1)
    if text.get("num_nextn_predict_layers"):  # as GLM-OCR says
        fault = "has one of another kind, which jaxmm does not run"
    elif not config["model_type"].startswith("qwen3_5") or layers == 0:
        fault = "has none"
    elif layers != 1 or text.get("mtp_use_dedicated_embeddings"):
        fault = "has several, or one with its own embeddings"
    elif folder.read(MANIFEST):
        fault = "is a converted checkpoint, which leaves it out"
    else:
        return
    raise SettingsError(
        f"--speculative-config's mtp needs Qwen3.5's draft layer, and {folder.name} {fault}. "
        "The method ngram works for every model."
    )


def _slots_before(tokens: Tokens) -> Array:
    """The KV slot of the token before each, or -1."""
    batch = tokens.batch
    count = len(tokens.ids)
    before = indices(batch, count) - 1
    pages = batch.page_table.at[owners(batch.query_starts, count), before // PAGE].get(mode="clip")
    return jnp.where((tokens.kv_slots >= 0) & (before >= 0), pages * PAGE + before % PAGE, -1)


def _one_each(tokens: Tokens, rows: Array) -> Tokens:
    """A step of the draft layer, in which each request decodes its token among these rows."""
    batch = tokens.batch
    is_real = jnp.arange(len(rows)) < batch.num_decodes
    return tokens._replace(
        ids=tokens.ids[rows],
        positions=tokens.positions[:, rows],
        long_context=tokens.long_context[rows],
        kv_slots=jnp.where(is_real, _slots_before(tokens)[rows], -1),
        batch=batch._replace(
            query_starts=jnp.minimum(jnp.arange(len(rows) + 1), batch.num_decodes),
            kv_lengths=jnp.where(is_real, indices(batch, len(tokens.ids))[rows], 0),
        ),
    )
