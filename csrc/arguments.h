// Turns the Python arguments of each op into a checked Op. Tensors are read through their Python attributes, so the
// extension does not depend on PyTorch's ABI. A wrong dtype, layout or shape raises ValueError.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "mailbox.h"
#include "ops.h"

namespace lockstep::arguments {

using Any = nanobind::handle;

constexpr const char* kLayout = "panels";

ExpertShape expert_shape(Any experts);
Mailbox mailbox(Any mailbox);

Op pack(Any rows, Index unit_bytes, Any out);
Op embed(Any table, Any tokens, Any out, float scale, std::optional<Index> first_token);
Op linear(Any x, Any weight, Any out, Any bias, float scale);
Op gated_linear(Any x, Any gate_up, Any out, std::optional<float> limit);
Op route(Any logits, Any routing, Any rows, Any ids, Any weights);
Op experts(Any x, Any experts, Any ids, Any weights, Any out, Any add, std::optional<float> limit);
Op expert_terms(Any x, Any experts, Any ids, Any terms, std::optional<float> limit);
Op add_terms(Any terms, Any ids, Any weights, Any out, Any add);
Op copy(Any x, Any out, Any sources, Any targets);
Op add(Any x, Any out);
Op rms_norm(Any x, Any norm, Any out, Any add, float scale);
Op rotate(Any x, Any rope, Any rows, Any out, Any norm);
Op store(Any x, Any cache, Any rows, Any norm, Any rope);
Op compress(Any x, Any raw, Any ape, Any norm, Any rope, Any cache, Any rows);
Op pool_pairs(Any x, Any raw, Any rows, Any out);
Op hyper_read(Any streams, Any weights, Any out);
Op hyper_mix(Any streams, Any weights, Any mix, Any pre);
Op hyper_write(Any streams, Any update, Any mix);
Op hyper_mean(Any streams, Any out, Any pre);
Op hash_ngrams(Any hashes, Any history, Any rows, Any out);
Op fetch_rows(Any table, Any indices, Any out);
Op engram_write(Any streams, Any memory, Any weights, float eps);
Op attention(Any q, Any keys, Any values, Any rows, float scale, Any out);
Op latent_attention(Any q, Any cache, Any rows, float scale, Any out);
Op sparse_attention(Any q, Any rows, float scale, Any out, Any window, Any cache, Any selected, Any sinks);
Op select(Any q, Any weights, Any keys, Any rows, Any out, Any among, Any nominate);
Op sample(Any logits, Any table, Any rows, Any out, Any masks);
Op score(Any logits, Any tokens, Any logprobs, Any normalizers);
Op match_ngram(Any table, Any slots, Index longest, Any ends, Any sizes);
Op lay_out(Any runs, Any table, Any num_proposed, Any rows);
Op pick(Any runs, Any rows, Any hidden, Any picks, Any out);
Op accept(Any runs, Any table, Any drawn);
Op expand_rows(Any rows, Any out, Index shift, Index filler);
Op split_rows(Any rows, Any split);
Op next_tokens(Any table, Any rows, Any out);
Op begin_drafts(Any table, Any drafts, Any cursors);
Op append_draft(Any table, Any drafts, Any cursors, Any logprobs, Any confidence_logits);
Op append_lookup(Any table, Any drafts, Any slots, Any ends, Any sizes, Index min_match, Index max_match);

}  // namespace lockstep::arguments
