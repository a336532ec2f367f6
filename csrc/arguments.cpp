#include "arguments.h"

#include "levels.h"

#include <array>
#include <limits>
#include <string_view>

namespace lockstep::arguments {
namespace {

namespace nb = nanobind;

constexpr Index kAnySize = -1;
constexpr const char* kFp8 = "torch.float8_e4m3fn";
constexpr float kNoLimit = std::numeric_limits<float>::infinity();

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class T = Index>
T field(Any object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

std::string text(Any object) { return nb::str(object).c_str(); }

template <class T>
constexpr const char* kDtype = std::is_same_v<T, float>     ? "torch.float32"
                               : std::is_same_v<T, int32_t> ? "torch.int32"
                               : std::is_same_v<T, int64_t> ? "torch.int64"
                                                            : "torch.uint8";

// A tensor of the given shape.
template <class T, int Axes>
View<T, Axes> view(Any tensor, const char* name, const Index (&shape)[Axes], std::string_view dtype = kDtype<T>) {
  const nb::object sizes = tensor.attr("shape"), strides = tensor.attr("stride")();
  View<T, Axes> result{reinterpret_cast<T*>(nb::cast<uintptr_t>(tensor.attr("data_ptr")()))};
  bool fits = nb::len(sizes) == Axes && field<bool>(tensor, "is_cpu") && text(tensor.attr("dtype")) == dtype;
  for (int axis = 0; fits && axis < Axes; ++axis) {
    result.shape[axis] = nb::cast<Index>(sizes[axis]);
    result.strides[axis] = nb::cast<Index>(strides[axis]);
    fits = shape[axis] == kAnySize || shape[axis] == result.shape[axis];
  }
  if (fits && (result.strides[Axes - 1] == 1 || result.width() <= 1 || result.size() == 0)) return result;

  std::string wanted;
  for (Index size : shape) wanted += (wanted.empty() ? "" : ", ") + (size == kAnySize ? "any" : std::to_string(size));
  throw std::invalid_argument(std::string(name) + " must be a " + std::string(dtype) + " CPU tensor of shape [" +
                              wanted + "] with a contiguous last axis, not " + text(tensor.attr("dtype")) + " of " +
                              text(sizes) + " with strides " + text(strides) + " on " + text(tensor.attr("device")));
}

template <class T, int Axes>
View<T, Axes> optional_view(Any tensor, const char* name, const Index (&shape)[Axes]) {
  return tensor.is_none() ? View<T, Axes>{} : view<T>(tensor, name, shape);
}

template <class T, int Axes>
View<T, Axes> member(Any object, const char* name, const Index (&shape)[Axes]) {
  return optional_view<T>(object.attr(name), name, shape);
}

Format float_format(const std::string& dtype) {
  if (dtype == "torch.bfloat16") return Format::bf16;
  if (dtype == "torch.float16") return Format::f16;
  require(dtype == "torch.float32", "dense values must be bfloat16, float16 or float32");
  return Format::f32;
}

// The start of a contiguous tensor of exactly `num_bytes`.
Byte* bytes(Any tensor, Index num_bytes) {
  require(field<bool>(tensor, "is_cpu") && nb::cast<bool>(tensor.attr("is_contiguous")()) &&
              field(tensor, "nbytes") == num_bytes,
          "a packed tensor must be contiguous, on the CPU, and of the size that its matrix's shape implies");
  return reinterpret_cast<Byte*>(nb::cast<uintptr_t>(tensor.attr("data_ptr")()));
}

// Python makes each codebook once, and keeps it for good.
const Byte* read_codebook(const BlockType& type) {
  if (!type.has_codebook) return nullptr;
  const nb::object codebook = nb::module_::import_("lockstep.ops.cpu.codebooks").attr("codebook");
  return bytes(codebook(type.name.data()), kCodebookValueBytes + 2 * type.grid_entries);
}

// Packing leaves blocks as they are, so they are read in either layout.
Blocks read_blocks(Any data, int index, Index num_rows, Index k) {
  const BlockType& type = kBlockTypes[index];
  require(k % type.values == 0, "a matrix's rows must hold whole blocks");
  const Index row_bytes = k / type.values * type.bytes;
  return {index, bytes(data, num_rows * row_bytes), row_bytes, read_codebook(type)};
}

Matrix read_matrix(Any matrix) {
  const std::string layout = text(matrix.attr("layout")), format = text(matrix.attr("format"));
  const nb::object data = matrix.attr("data");
  Matrix m;
  m.groups = field(matrix, "groups");
  m.n = field(matrix, "n");
  m.k = field(matrix, "k");
  require(m.groups > 0 && m.n > 0 && m.k > 0, "a matrix cannot be empty");
  if (const int type = find_block_type(format); type != kNoBlockType) {
    m.blocks = read_blocks(data, type, m.groups * m.n, m.k);
    m.rounds_inputs = field<bool>(matrix, "rounds_inputs");
    m.rounds_twice = m.rounds_inputs && field<bool>(matrix, "is_vocabulary");
    return m;
  }
  if (layout != kLayout)
    throw std::invalid_argument("the cpu back end cannot read a matrix in the '" + layout + "' layout: pack it first");
  m.format = format == "fp8"     ? Format::fp8
             : format == "mxfp4" ? Format::mxfp4
             : format == "int8"  ? Format::int8
                                 : float_format(text(data.attr("dtype")));
  const Index num_panels = m.groups * round_up(m.n, kStrip) / kPanel;
  Panels& panels = m.panels;
  panels.line_bytes = kPanel * unit_of(m.format).bytes;
  panels.panel_bytes = ceil_div(m.k, unit_of(m.format).depth) * panels.line_bytes;
  panels.data = bytes(data, num_panels * panels.panel_bytes);
  if (unit_of(m.format).scale_bytes == 0) {
    m.rounds_inputs = field<bool>(matrix, "rounds_inputs");
    require(!m.rounds_inputs || (m.format == Format::bf16 && has_fast_bfloat16()),
            "a dense matrix can round its inputs only in bfloat16, on a processor with fast instructions for that");
    return m;
  }
  panels.block = m.format == Format::mxfp4 ? 32 : nb::cast<Index>(matrix.attr("block")[1]);
  const Index depth = unit_of(m.format).depth;
  require(panels.block > 0 && panels.block % depth == 0 && m.k % depth == 0, "a matrix's blocks must hold whole units");
  m.rounds_inputs = field<bool>(matrix, "rounds_inputs");
  require(!m.rounds_inputs || (m.format != Format::fp8 && panels.block == 32 && m.k % 32 == 0),
          "only int8 and MXFP4 matrices with whole blocks of 32 can round their inputs");
  panels.panel_scale_bytes = ceil_div(m.k, panels.block) * kPanel * unit_of(m.format).scale_bytes;
  panels.scales = bytes(matrix.attr("scales"), num_panels * panels.panel_scale_bytes);
  return m;
}

Gated read_gated(Any gate_up) {
  const Matrix first = read_matrix(gate_up);
  if (gate_up.attr("up").is_none()) {
    require(first.groups == 2, "gate_up must have two groups");
    return {first.group(0), first.group(1), false};
  }
  const Matrix up = read_matrix(gate_up.attr("up"));
  require(first.groups == 1 && up.groups == 1 && up.n == first.n && up.k == first.k,
          "a gate and its up projection do not match");
  require(!first.panels.scales && !up.panels.scales, "a gate and an up projection that lie apart cannot have scales");
  return {first, up, true};
}

Rows read_rows(Any rows, Index size = kAnySize) {
  const auto slots = member<int32_t>(rows, "slots", {size});
  return {slots, member<int32_t>(rows, "positions", {slots.size()}), member<int32_t>(rows, "tokens", {slots.size()}),
          member<int32_t>(rows, "offsets", {slots.size()})};
}

Runs read_runs(Any runs) {
  const auto slots = member<int32_t>(runs, "slots", {kAnySize});
  const auto ints = [&](const char* name) { return member<int32_t>(runs, name, {slots.size()}); };
  return {.slots = slots,
          .num_known = ints("num_known"),
          .depths = ints("depths"),
          .samples = ints("samples"),
          .num_drafts = ints("num_drafts"),
          .row_starts = ints("row_starts"),
          .pick_starts = ints("pick_starts"),
          .num_accepted = ints("num_accepted"),
          .last_rows = ints("last_rows")};
}

Coding read_coding(Any cache) {
  const Coding coding{field(cache, "num_coded"), field(cache, "group"), field<bool>(cache, "is_fp4"),
                      field<bool>(cache, "has_fp8_scales"), field<bool>(cache, "hadamard")};
  require(coding.group == 16 || coding.group == 32 || coding.group == 64 || (coding.group == 128 && !coding.fp4),
          "a cache's groups have 16, 32 or 64 channels, or in FP8 128");
  require(!coding.hadamard || (!coding.fp4 && coding.width == coding.group && coding.width == field(cache, "width")),
          "an entry under the Hadamard matrix must be one FP8 group");
  require(coding.fp4 || !coding.fp8_scales, "only FP4 codes can have FP8 scales");
  require(!coding.fp4 || (coding.width == field(cache, "width") && coding.width % coding.group == 0),
          "FP4 codes must cover an entry, in whole groups");
  return coding;
}

Paged read_paged(Any cache, Index width = kAnySize) {
  Paged paged;
  if (cache.is_none()) return paged;
  const std::string dtype = text(cache.attr("data").attr("dtype"));
  paged.format = float_format(dtype);
  auto data = view<Byte>(cache.attr("data"), "a cache's data", {kAnySize, kAnySize, kAnySize}, dtype);
  for (int axis : {0, 1}) data.strides[axis] *= paged.format == Format::f32 ? 4 : 2;
  paged.data = {data};
  const Index pages = paged.num_pages = data.shape[0], entries = paged.page_entries = data.shape[1];
  if (const nb::object codes = cache.attr("codes"); !codes.is_none()) {
    const Coding coding = paged.coding = read_coding(cache);
    const Index num_groups = ceil_div(coding.width, coding.group);
    paged.codes = {view<Byte>(codes, "a cache's codes", {pages, entries, kAnySize}, coding.fp4 ? kDtype<Byte> : kFp8)};
    paged.scales = {view<Byte>(cache.attr("scales"), "a cache's scales", {pages, entries, num_groups},
                               coding.fp8_scales ? kFp8 : kDtype<Byte>)};
  }
  paged.table = member<int32_t>(cache, "table", {kAnySize, kAnySize});
  paged.stride = field(cache, "stride");
  paged.width = paged.coding.width + paged.data.width();
  require(paged.page_entries > 0 && paged.stride > 0 && paged.width > 0, "a cache's sizes must be positive");
  require(width == kAnySize || width == paged.width, "a cache's entries are not as wide as the op needs");
  return paged;
}

Candidates read_candidates(Any object, Index num_rows) {
  if (object.is_none()) return {};
  const Candidates candidates{member<int32_t>(object, "blocks", {num_rows, kAnySize}), field(object, "block_entries")};
  require(candidates.blocks.width() > 0 && candidates.block_entries > 0, "a row needs some candidates");
  return candidates;
}

HyperWeights read_hyper_weights(Any weights, Index hidden, bool needs_mix) {
  const auto fn = member<float>(weights, "fn", {kAnySize, kStreams * hidden});
  const bool is_head = fn.size() == kStreams;
  require(is_head ? !needs_mix : fn.size() == kStreams * (2 + kStreams), "fn must have 24 rows, or 4 and no mix");
  return {fn,
          member<float>(weights, "base", {fn.size()}),
          member<float>(weights, "scale", {is_head ? 1 : 3}),
          field<float>(weights, "norm_eps"),
          field<float>(weights, "eps"),
          field(weights, "iterations")};
}

Norm read_norm(Any norm, Index num_channels) {
  if (norm.is_none()) return {};
  const Index width = field(norm, "width");
  require(0 < width && width <= num_channels, "a norm must fit in its input");
  return {width, field<float>(norm, "eps"), member<float>(norm, "weight", {width}),
          member<float>(norm, "bias", {width})};
}

Rope read_rope(Any object, Index num_channels) {
  if (object.is_none()) return {};
  const Rope rope{member<float>(object, "frequencies", {kAnySize}), field(object, "start"),
                  field<bool>(object, "interleaved"), field<float>(object, "magnitude")};
  require(rope.start >= 0 && rope.start + 2 * rope.frequencies.size() <= num_channels, "a rope must fit in its input");
  return rope;
}

SlotTable read_slot_table(Any table) {
  const auto tokens = member<int32_t>(table, "tokens", {kAnySize, kAnySize});
  const auto bias_tokens = member<int32_t>(table, "bias_tokens", {tokens.size(), kAnySize});
  const auto ints = [&](const char* name) { return member<int32_t>(table, name, {tokens.size()}); };
  const auto floats = [&](const char* name) { return member<float>(table, name, {tokens.size()}); };
  return {.tokens = tokens,
          .lengths = ints("lengths"),
          .prompt_lengths = ints("prompt_lengths"),
          .seeds = member<int64_t>(table, "seeds", {tokens.size()}),
          .temperature = floats("temperature"),
          .top_k = ints("top_k"),
          .top_p = floats("top_p"),
          .min_p = floats("min_p"),
          .frequency_penalty = floats("frequency_penalty"),
          .presence_penalty = floats("presence_penalty"),
          .repetition_penalty = floats("repetition_penalty"),
          .num_biases = ints("num_biases"),
          .bias_tokens = bias_tokens,
          .bias_values = member<float>(table, "bias_values", bias_tokens.shape),
          .bias_bans = member<int32_t>(table, "bias_bans", bias_tokens.shape)};
}

DraftTable read_draft_table(Any drafts, const SlotTable& table) {
  const Index num_slots = table.tokens.size();
  const auto sources = member<int32_t>(drafts, "sources", {num_slots, kAnySize});
  return {.counts = member<int32_t>(drafts, "counts", {num_slots}),
          .matches = member<int32_t>(drafts, "matches", {num_slots}),
          .sources = sources,
          .confidences = member<float>(drafts, "confidences", sources.shape),
          .logprobs = member<float>(drafts, "logprobs", sources.shape)};
}

// [rows, groups, width], of which [rows, width] is the case of one group.
View<float, 3> grouped_view(Any tensor, const char* name) {
  if (field(tensor, "ndim") == 3) return view<float>(tensor, name, {kAnySize, kAnySize, kAnySize});
  const auto rows = view<float>(tensor, name, {kAnySize, kAnySize});
  return {rows.data, {rows.size(), 1, rows.width()}, {rows.strides[0], 0, 1}};
}

Copy read_copy(Any x, Any out, Any sources, Any targets) {
  Copy op{};
  op.x = grouped_view(x, "x");
  op.out = grouped_view(out, "out");
  require(op.x.shape[1] == op.out.shape[1] && op.x.width() == op.out.width(), "the rows of x and out differ in shape");
  op.sources = optional_view<int32_t>(sources, "sources", {kAnySize});
  op.targets = optional_view<int32_t>(targets, "targets", {kAnySize});
  op.num_rows = sources.is_none() ? op.x.size() : op.sources.size();
  require(op.num_rows == (targets.is_none() ? op.out.size() : op.targets.size()), "each row needs one place in out");
  return op;
}

Attention read_queries(Any q, Any rows, float scale, Any out) {
  Attention op{};
  op.q = view<float>(q, "q", {kAnySize, kAnySize, kAnySize});
  op.out = view<float>(out, "out", {op.q.size(), op.q.shape[1], kAnySize});
  op.rows = read_rows(rows, op.q.size());
  op.scale = scale;
  op.num_kv_heads = 1;
  require(op.q.shape[1] > 0 && op.q.width() > 0, "attention needs heads and channels");
  return op;
}

Choices read_choices(Any x, Any experts, Any ids, std::optional<float> limit) {
  const ExpertShape shape = expert_shape(experts);
  const auto inputs = view<float>(x, "x", {kAnySize, shape.gate_up.gate.k});
  return {.x = inputs,
          .shape = shape,
          .addresses = member<int64_t>(experts, "addresses", {kAnySize, 4}),
          .ids = view<int32_t>(ids, "ids", {inputs.size(), kAnySize}),
          .limit = limit.value_or(kNoLimit)};
}

WeightedSum read_weighted_sum(const View<int32_t, 2>& ids, Index width, Any weights, Any out, Any add) {
  return {.weights = view<float>(weights, "weights", ids.shape),
          .out = view<float>(out, "out", {ids.size(), width}),
          .add = optional_view<float>(add, "add", {ids.size(), width})};
}

}  // namespace

ExpertShape expert_shape(Any experts) {
  const Gated gate_up = read_gated(experts.attr("gate_up")[0]);
  const Matrix down = read_matrix(experts.attr("down")[0]);
  require(down.groups == 1 && down.k == gate_up.gate.n, "an expert's two matrices do not match");
  return {gate_up, down};
}

Mailbox mailbox(Any mailbox) {
  return {.request = reinterpret_cast<Request*>(member<int32_t>(mailbox, "request", {sizeof(Request) / 4}).data),
          .reply = member<int32_t>(mailbox, "reply", {1}).data,
          .addresses = member<int64_t>(mailbox, "addresses", {kAnySize, 4}),
          .ids = member<int32_t>(mailbox, "ids", {kAnySize}),
          .x = member<float>(mailbox, "x", {kAnySize}),
          .terms = member<float>(mailbox, "terms", {kAnySize})};
}

Op pack(Any rows, Index unit_bytes, Any out) {
  require(unit_bytes == 1 || unit_bytes == 2 || unit_bytes == 4, "a unit has 1, 2 or 4 bytes");
  const auto source = view<Byte>(rows, "rows", {kAnySize, kAnySize, kAnySize});
  const Index num_bytes = source.size() * round_up(source.shape[1], kStrip) * round_up(source.width(), unit_bytes);
  return Pack{source, unit_bytes, bytes(out, num_bytes)};
}

Op embed(Any table, Any tokens, Any out, float scale, std::optional<Index> first_token) {
  const Matrix matrix = read_matrix(table);
  const auto ids = view<int32_t>(tokens, "tokens", {kAnySize});
  return Embed{matrix, ids, view<float>(out, "out", {ids.size(), matrix.k}), scale, first_token};
}

Op linear(Any x, Any weight, Any out, Any bias, float scale) {
  require(weight.attr("up").is_none(), "a gate whose up projection lies apart is for gated_linear and experts alone");
  const Matrix w = read_matrix(weight);
  if (field(x, "ndim") == 3) {
    const auto inputs = view<float>(x, "x", {kAnySize, w.groups, w.k});
    return Linear{inputs,
                  w,
                  view<float>(out, "out", {inputs.size(), w.groups, w.n}),
                  {optional_view<float>(bias, "bias", {w.n}).data, {w.groups, w.n}, {0, 1}},
                  scale};
  }
  // Every group reads the same input, and their outputs lie side by side.
  const auto inputs = view<float>(x, "x", {kAnySize, w.k});
  const auto outputs = view<float>(out, "out", {inputs.size(), w.groups * w.n});
  return Linear{{inputs.data, {inputs.size(), w.groups, w.k}, {inputs.strides[0], 0, 1}},
                w,
                {outputs.data, {inputs.size(), w.groups, w.n}, {outputs.strides[0], w.n, 1}},
                {optional_view<float>(bias, "bias", {w.groups * w.n}).data, {w.groups, w.n}, {w.n, 1}},
                scale};
}

Op gated_linear(Any x, Any gate_up, Any out, std::optional<float> limit) {
  const Gated w = read_gated(gate_up);
  const auto inputs = view<float>(x, "x", {kAnySize, w.gate.k});
  return GatedLinear{inputs, w, view<float>(out, "out", {inputs.size(), w.gate.n}), limit.value_or(kNoLimit)};
}

Op route(Any logits, Any routing, Any rows, Any ids, Any weights) {
  const auto inputs = view<float>(logits, "logits", {kAnySize, kAnySize});
  const auto chosen = view<int32_t>(ids, "ids", {inputs.size(), kAnySize});
  const std::string scoring = text(routing.attr("scoring"));
  require(scoring == "softmax" || scoring == "sigmoid" || scoring == "sqrtsoftplus", "unknown scoring of experts");
  const nb::object held = routing.attr("placement");
  const Placement place{field(held, "first"), field(held, "count"), field(held, "num_shared"), field(held, "num_turns"),
                        field(held, "turn")};
  const Index num_chosen = chosen.width() - place.num_shared;
  require(num_chosen > 0 && place.num_shared >= 0 && place.num_turns > 0, "the placement of experts does not fit");
  const Routing r{.scoring = scoring == "softmax"   ? Scoring::softmax
                             : scoring == "sigmoid" ? Scoring::sigmoid
                                                    : Scoring::sqrtsoftplus,
                  .normalize = field<bool>(routing, "normalize"),
                  .scale = field<float>(routing, "scale"),
                  .num_groups = field(routing, "num_groups"),
                  .top_groups = field(routing, "top_groups"),
                  .group_terms = field(routing, "group_terms"),
                  .bias = member<float>(routing, "bias", {inputs.width()}),
                  .table = member<int32_t>(routing, "table", {kAnySize, num_chosen}),
                  .placement = place};
  require(num_chosen <= inputs.width(), "cannot choose more experts than there are");
  require(r.num_groups > 0 && r.top_groups > 0 && inputs.width() % r.num_groups == 0, "experts must form equal groups");
  return Route{inputs, r, read_rows(rows, inputs.size()), chosen, view<float>(weights, "weights", chosen.shape)};
}

Op experts(Any x, Any experts, Any ids, Any weights, Any out, Any add, std::optional<float> limit) {
  const Choices choices = read_choices(x, experts, ids, limit);
  return Experts{choices, read_weighted_sum(choices.ids, choices.shape.down.n, weights, out, add)};
}

Op expert_terms(Any x, Any experts, Any ids, Any terms, std::optional<float> limit) {
  const Choices choices = read_choices(x, experts, ids, limit);
  return ExpertTerms{choices,
                     view<float>(terms, "terms", {choices.ids.size(), choices.ids.width(), choices.shape.down.n})};
}

Op add_terms(Any terms, Any ids, Any weights, Any out, Any add) {
  const auto chosen = view<int32_t>(ids, "ids", {kAnySize, kAnySize});
  const auto values = view<float>(terms, "terms", {chosen.size(), chosen.width(), kAnySize});
  return AddTerms{values, chosen, read_weighted_sum(chosen, values.width(), weights, out, add)};
}

Op copy(Any x, Any out, Any sources, Any targets) { return read_copy(x, out, sources, targets); }

Op add(Any x, Any out) {
  Copy op = read_copy(x, out, nb::none(), nb::none());
  op.adds = true;
  return op;
}

Op rms_norm(Any x, Any norm, Any out, Any add, float scale) {
  const auto inputs = view<float>(x, "x", {kAnySize, kAnySize});
  return RmsNorm{inputs, read_norm(norm, inputs.width()), view<float>(out, "out", inputs.shape),
                 optional_view<float>(add, "add", inputs.shape), scale};
}

Op rotate(Any x, Any rope, Any rows, Any out, Any norm) {
  const auto heads = view<float>(x, "x", {kAnySize, kAnySize, kAnySize});
  return Rotate{heads, read_rope(rope, heads.width()), read_rows(rows, heads.size()),
                view<float>(out, "out", heads.shape), read_norm(norm, heads.width())};
}

Op store(Any x, Any cache, Any rows, Any norm, Any rope) {
  const auto heads = view<float>(x, "x", {kAnySize, kAnySize, kAnySize});
  return Store{heads, read_paged(cache, heads.shape[1] * heads.width()), read_rows(rows, heads.size()),
               read_norm(norm, heads.width()), read_rope(rope, heads.width())};
}

Op compress(Any x, Any raw, Any ape, Any norm, Any rope, Any cache, Any rows) {
  const Paged out = read_paged(cache);
  const auto offsets = view<float>(ape, "ape", {out.stride, kAnySize});
  require(offsets.width() == out.width || offsets.width() == 2 * out.width, "ape must be one or two entries wide");
  const auto inputs = view<float>(x, "x", {kAnySize, 2 * offsets.width()});
  return Compress{
      inputs, read_paged(raw, inputs.width()), offsets, read_norm(norm, out.width), read_rope(rope, out.width),
      out,    read_rows(rows, inputs.size())};
}

Op pool_pairs(Any x, Any raw, Any rows, Any out) {
  const auto outputs = view<float>(out, "out", {kAnySize, kAnySize});
  const auto inputs = view<float>(x, "x", {outputs.size(), 2 * outputs.width()});
  return PoolPairs{inputs, read_paged(raw, inputs.width()), read_rows(rows, inputs.size()), outputs};
}

Op hyper_read(Any streams, Any weights, Any out) {
  const auto inputs = view<float>(streams, "streams", {kAnySize, kStreams, kAnySize});
  return HyperRead{inputs,
                   read_hyper_weights(weights, inputs.width(), false),
                   view<float>(out, "out", {inputs.size(), inputs.width()}),
                   {},
                   {}};
}

Op hyper_mix(Any streams, Any weights, Any mix, Any pre) {
  const auto inputs = view<float>(streams, "streams", {kAnySize, kStreams, kAnySize});
  return HyperRead{inputs,
                   read_hyper_weights(weights, inputs.width(), true),
                   {},
                   view<float>(mix, "mix", {inputs.size(), kStreams * (1 + kStreams)}),
                   optional_view<float>(pre, "pre", {inputs.size(), kStreams})};
}

Op hyper_write(Any streams, Any update, Any mix) {
  const auto inputs = view<float>(streams, "streams", {kAnySize, kStreams, kAnySize});
  return HyperWrite{inputs, view<float>(update, "update", {inputs.size(), inputs.width()}),
                    view<float>(mix, "mix", {inputs.size(), kStreams * (1 + kStreams)})};
}

Op hyper_mean(Any streams, Any out, Any pre) {
  const auto inputs = view<float>(streams, "streams", {kAnySize, kStreams, kAnySize});
  return HyperMean{inputs, view<float>(out, "out", {inputs.size(), inputs.width()}),
                   optional_view<float>(pre, "pre", {inputs.size(), kStreams})};
}

Op hash_ngrams(Any hashes, Any history, Any rows, Any out) {
  const auto indices = view<int32_t>(out, "out", {kAnySize, kAnySize});
  const NgramHashes h{.folded = member<int32_t>(hashes, "folded", {kAnySize}),
                      .pad_token = field(hashes, "pad_token"),
                      .multipliers = member<int64_t>(hashes, "multipliers", {indices.width(), kAnySize}),
                      .moduli = member<int32_t>(hashes, "moduli", {indices.width()}),
                      .first_rows = member<int32_t>(hashes, "first_rows", {indices.width()})};
  const Paged tokens = read_paged(history, 1);
  require(tokens.format == Format::f32 && !tokens.codes, "a history of tokens must be float32");
  return HashNgrams{h, tokens, read_rows(rows, indices.size()), indices};
}

Op fetch_rows(Any table, Any indices, Any out) {
  const auto codes = view<Byte>(table.attr("codes"), "a table's codes", {kAnySize, kAnySize}, kFp8);
  require(codes.width() % kTableGroup == 0, "a table's rows must hold whole groups");
  const HostTable rows{codes, member<Byte>(table, "scales", {codes.size(), codes.width() / kTableGroup}),
                       field<bool>(table, "is_mapped")};
  const auto wanted = view<int32_t>(indices, "indices", {kAnySize, kAnySize});
  return FetchRows{rows, wanted, view<float>(out, "out", {wanted.size(), wanted.width(), codes.width()})};
}

Op engram_write(Any streams, Any memory, Any weights, float eps) {
  const auto inputs = view<float>(streams, "streams", {kAnySize, kStreams, kAnySize});
  return EngramWrite{inputs, view<float>(memory, "memory", {inputs.size(), kStreams + 1, inputs.width()}),
                     view<float>(weights, "weights", {kStreams, inputs.width()}), eps};
}

Op attention(Any q, Any keys, Any values, Any rows, float scale, Any out) {
  Attention op = read_queries(q, rows, scale, out);
  op.keys = read_paged(keys);
  op.num_kv_heads = op.keys.width / op.q.width();
  require(op.num_kv_heads > 0 && op.keys.width % op.q.width() == 0 && op.q.shape[1] % op.num_kv_heads == 0,
          "the keys must hold whole heads, each shared by as many query heads");
  op.values = read_paged(values, op.num_kv_heads * op.out.width());
  return op;
}

Op latent_attention(Any q, Any cache, Any rows, float scale, Any out) {
  return sparse_attention(q, rows, scale, out, nb::none(), cache, nb::none(), nb::none());
}

Op sparse_attention(Any q, Any rows, float scale, Any out, Any window, Any cache, Any selected, Any sinks) {
  Attention op = read_queries(q, rows, scale, out);
  require(op.out.width() <= op.q.width(), "a value cannot be wider than its entry");
  require(!window.is_none() || !cache.is_none(), "attention needs a window or a cache");
  op.keys = op.values = read_paged(cache, op.q.width());
  if (!window.is_none())
    op.window = {read_paged(window.attr("cache"), op.q.width()), field(window, "size"), field(window, "block")};
  op.selected = optional_view<int32_t>(selected, "selected", {op.q.size(), kAnySize});
  op.sinks = optional_view<float>(sinks, "sinks", {op.q.shape[1]});
  return op;
}

Op select(Any q, Any weights, Any keys, Any rows, Any out, Any among, Any nominate) {
  const auto heads = view<float>(q, "q", {kAnySize, kAnySize, kAnySize});
  require(among.is_none() || nominate.is_none(), "a selection among candidates cannot nominate others");
  return Select{.q = heads,
                .weights = view<float>(weights, "weights", {heads.size(), heads.shape[1]}),
                .keys = read_paged(keys, heads.width()),
                .rows = read_rows(rows, heads.size()),
                .out = view<int32_t>(out, "out", {heads.size(), kAnySize}),
                .among = read_candidates(among, heads.size()),
                .nominate = read_candidates(nominate, heads.size())};
}

Op sample(Any logits, Any table, Any rows, Any out, Any masks) {
  const auto inputs = view<float>(logits, "logits", {kAnySize, kAnySize});
  return Sample{inputs, read_slot_table(table), read_rows(rows, inputs.size()),
                view<int32_t>(out, "out", {inputs.size()}),
                optional_view<int32_t>(masks, "masks", {inputs.size(), ceil_div(inputs.width(), 32)})};
}

Op score(Any logits, Any tokens, Any logprobs, Any normalizers) {
  const auto inputs = view<float>(logits, "logits", {kAnySize, kAnySize});
  return Score{inputs, view<int32_t>(tokens, "tokens", {inputs.size()}),
               view<float>(logprobs, "logprobs", {inputs.size()}),
               view<float>(normalizers, "normalizers", {inputs.size()})};
}

Op match_ngram(Any table, Any slots, Index longest, Any ends, Any sizes) {
  const auto inputs = view<int32_t>(slots, "slots", {kAnySize});
  return MatchNgram{read_slot_table(table), inputs, longest, view<int32_t>(ends, "ends", inputs.shape),
                    view<int32_t>(sizes, "sizes", inputs.shape)};
}

Op lay_out(Any runs, Any table, Any num_proposed, Any rows) {
  const SlotTable slots = read_slot_table(table);
  return LayOut{read_runs(runs), slots, view<int32_t>(num_proposed, "num_proposed", {slots.tokens.size()}),
                read_rows(rows)};
}

Op pick(Any runs, Any rows, Any hidden, Any picks, Any out) {
  const auto outputs = view<float>(out, "out", {kAnySize, kAnySize});
  const auto states = view<float>(hidden, "hidden", {kAnySize, outputs.width()});
  return Pick{read_runs(runs), read_rows(rows, states.size()), states, read_rows(picks, outputs.size()), outputs};
}

Op accept(Any runs, Any table, Any drawn) {
  return Accept{read_runs(runs), read_slot_table(table), view<int32_t>(drawn, "drawn", {kAnySize})};
}

Op expand_rows(Any rows, Any out, Index shift, Index filler) {
  const ExpandRows op{read_rows(rows), read_rows(out), shift, filler};
  require(op.rows.size() > 0 && op.out.size() % op.rows.size() == 0, "out must hold a run of one length for each row");
  return op;
}

Op split_rows(Any rows, Any split) {
  const Rows whole = read_rows(rows);
  const Rows own = read_rows(split.attr("rows"));
  const Index num_ranks = field(split, "num_ranks");
  require(own.size() % 2 == 0 && own.size() * num_ranks >= whole.size(), "the ranks' shares must be even and hold all");
  return SplitRows{.rows = whole,
                   .rank = field(split, "rank"),
                   .num_ranks = num_ranks,
                   .interleaved = field<bool>(split, "interleaved"),
                   .own = own,
                   .sources = member<int32_t>(split, "sources", {own.size()}),
                   .places = member<int32_t>(split, "places", {whole.size()})};
}

Op next_tokens(Any table, Any rows, Any out) {
  const Rows inputs = read_rows(rows);
  return NextTokens{read_slot_table(table), inputs, view<int32_t>(out, "out", {inputs.size()})};
}

Op begin_drafts(Any table, Any drafts, Any cursors) {
  const SlotTable slots = read_slot_table(table);
  return BeginDrafts{slots, read_draft_table(drafts, slots), read_rows(cursors)};
}

Op append_draft(Any table, Any drafts, Any cursors, Any logprobs, Any confidence_logits) {
  const SlotTable slots = read_slot_table(table);
  const Rows rows = read_rows(cursors);
  return AppendDraft{slots, read_draft_table(drafts, slots), rows, view<float>(logprobs, "logprobs", {rows.size()}),
                     optional_view<float>(confidence_logits, "confidence_logits", {rows.size()})};
}

Op append_lookup(Any table, Any drafts, Any slots, Any ends, Any sizes, Index min_match, Index max_match) {
  const SlotTable slot_table = read_slot_table(table);
  const auto inputs = view<int32_t>(slots, "slots", {kAnySize});
  return AppendLookup{.table = slot_table,
                      .drafts = read_draft_table(drafts, slot_table),
                      .slots = inputs,
                      .ends = view<int32_t>(ends, "ends", inputs.shape),
                      .sizes = view<int32_t>(sizes, "sizes", inputs.shape),
                      .min_match = min_match,
                      .max_match = max_match};
}

}  // namespace lockstep::arguments
