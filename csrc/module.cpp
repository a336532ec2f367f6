// The Python module: a back end that runs ops at once, or collects them into a program to run later.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cfenv>
#include <span>

#include "arguments.h"
#include "expert_worker.h"
#include "levels.h"

namespace lockstep {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

struct Program {
  std::vector<Op> ops;
  std::vector<nb::object> owners;  // Of the memory that the ops point into.
};

// The calling thread computes too, so it must round and treat subnormals as the workers do.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

Dispatch* find_level(const std::string& name) {
  std::string names;
  for (const Level& level : supported_levels()) {
    if (level.name == name) return level.dispatch;
    names += std::string(names.empty() ? "" : ", ") + level.name;
  }
  throw std::invalid_argument("this processor cannot run the SIMD level '" + name + "'; it has " + names);
}

class Backend {
 public:
  Backend(const std::string& level, int num_threads) : dispatch_(find_level(level)) {
    if (num_threads < 1) throw std::invalid_argument("the cpu back end needs at least one thread");
    pool_ = std::make_unique<Pool>(num_threads);
  }

  template <class... Owners>
  void submit(std::span<const Op> ops, const Owners&... owners) {
    if (!captured_) return run(ops);
    captured_->ops.insert(captured_->ops.end(), ops.begin(), ops.end());
    captured_->owners.push_back(nb::make_tuple(owners...));
  }

  void run(std::span<const Op> ops) {
    nb::gil_scoped_release released;
    std::lock_guard lock(running_);
    DefaultFloatEnvironment environment;
    for (const Op& op : ops) dispatch_(op, *pool_);
  }

  void begin_capture() { captured_.emplace(); }
  Program end_capture() { return std::exchange(captured_, std::nullopt).value(); }

 private:
  Dispatch* dispatch_;
  std::unique_ptr<Pool> pool_;
  std::mutex running_;
  std::optional<Program> captured_;
};

template <class... Arguments>
auto method(Op (*read)(Arguments...)) {
  return [read](Backend& backend, Arguments... arguments) {
    const Op op = read(arguments...);
    backend.submit({&op, 1}, arguments...);
  };
}

void open_expert_worker(ExpertWorker* worker, const std::string& level, int num_threads, nb::list layers,
                        nb::handle mailbox) {
  std::vector<ExpertShape> shapes;
  for (nb::handle layer : layers) shapes.push_back(arguments::expert_shape(layer));
  new (worker) ExpertWorker(find_level(level), num_threads, std::move(shapes), arguments::mailbox(mailbox));
}

auto optional(const char* name) { return nb::arg(name).none() = nb::none(); }

}  // namespace
}  // namespace lockstep

NB_MODULE(_native, module) {
  using namespace lockstep;
  namespace read = arguments;

  nb::set_leak_warnings(false);  // A back end may well live until the interpreter exits.
  module.attr("LAYOUT") = read::kLayout;
  module.attr("STRIP") = kStrip;
  module.def("has_fast_bfloat16", has_fast_bfloat16);
  module.def("levels", [] {
    std::vector<std::string> names;
    for (const Level& level : supported_levels()) names.push_back(level.name);
    return names;
  });

  nb::class_<Program>(module, "Program").def("__len__", [](const Program& program) { return program.ops.size(); });

  nb::class_<ExpertWorker>(module, "ExpertWorker")
      .def("__init__", open_expert_worker, "level"_a, "num_threads"_a, "layers"_a, "mailbox"_a, nb::keep_alive<1, 4>(),
           nb::keep_alive<1, 5>())
      .def("error", &ExpertWorker::error)
      .def("take_work", &ExpertWorker::take_work);

  nb::class_<Backend>(module, "Backend")
      .def(nb::init<const std::string&, int>(), "level"_a, "num_threads"_a)
      .def("_begin_capture", &Backend::begin_capture)
      .def("_end_capture", &Backend::end_capture)
      .def("_submit",
           [](Backend& backend, nb::handle program) { backend.submit(nb::cast<const Program&>(program).ops, program); })
      .def("_pack",
           [](Backend& backend, nb::handle rows, Index unit_bytes, nb::handle out) {
             const Op op = read::pack(rows, unit_bytes, out);
             backend.run({&op, 1});
           })
      .def("embed", method(read::embed), "table"_a, "tokens"_a, "out"_a, "scale"_a = 1.f, optional("first_token"))
      .def("linear", method(read::linear), "x"_a, "weight"_a, "out"_a, optional("bias"), "scale"_a = 1.f)
      .def("gated_linear", method(read::gated_linear), "x"_a, "gate_up"_a, "out"_a, optional("limit"))
      .def("route", method(read::route), "logits"_a, "routing"_a, "rows"_a, "ids"_a, "weights"_a)
      .def("experts", method(read::experts), "x"_a, "experts"_a, "ids"_a, "weights"_a, "out"_a, optional("add"),
           optional("limit"))
      .def("expert_terms", method(read::expert_terms), "x"_a, "experts"_a, "ids"_a, "terms"_a, optional("limit"))
      .def("add_terms", method(read::add_terms), "terms"_a, "ids"_a, "weights"_a, "out"_a, optional("add"))
      .def("copy", method(read::copy), "x"_a, "out"_a, optional("sources"), optional("targets"))
      .def("add", method(read::add), "x"_a, "out"_a)
      .def("rms_norm", method(read::rms_norm), "x"_a, "norm"_a, "out"_a, optional("add"), "scale"_a = 1.f)
      .def("rotate", method(read::rotate), "x"_a, "rope"_a, "rows"_a, "out"_a, optional("norm"))
      .def("store", method(read::store), "x"_a, "cache"_a, "rows"_a, optional("norm"), optional("rope"))
      .def("compress", method(read::compress), "x"_a, "raw"_a, "ape"_a, "norm"_a, "rope"_a, "cache"_a, "rows"_a)
      .def("pool_pairs", method(read::pool_pairs), "x"_a, "raw"_a, "rows"_a, "out"_a)
      .def("hyper_read", method(read::hyper_read), "streams"_a, "weights"_a, "out"_a)
      .def("hyper_mix", method(read::hyper_mix), "streams"_a, "weights"_a, "mix"_a, optional("pre"))
      .def("hyper_write", method(read::hyper_write), "streams"_a, "update"_a, "mix"_a)
      .def("hyper_mean", method(read::hyper_mean), "streams"_a, "out"_a, optional("pre"))
      .def("hash_ngrams", method(read::hash_ngrams), "hashes"_a, "history"_a, "rows"_a, "out"_a)
      .def("fetch_rows", method(read::fetch_rows), "table"_a, "indices"_a, "out"_a)
      .def("engram_write", method(read::engram_write), "streams"_a, "memory"_a, "weights"_a, "eps"_a)
      .def("attention", method(read::attention), "q"_a, "keys"_a, "values"_a, "rows"_a, "scale"_a, "out"_a)
      .def("latent_attention", method(read::latent_attention), "q"_a, "cache"_a, "rows"_a, "scale"_a, "out"_a)
      .def("sparse_attention", method(read::sparse_attention), "q"_a, "rows"_a, "scale"_a, "out"_a, optional("window"),
           optional("cache"), optional("selected"), optional("sinks"))
      .def("select", method(read::select), "q"_a, "weights"_a, "keys"_a, "rows"_a, "out"_a, optional("among"),
           optional("nominate"))
      .def("sample", method(read::sample), "logits"_a, "table"_a, "rows"_a, "out"_a, optional("masks"))
      .def("score", method(read::score), "logits"_a, "tokens"_a, "logprobs"_a, "normalizers"_a)
      .def("match_ngram", method(read::match_ngram), "table"_a, "slots"_a, "longest"_a, "ends"_a, "sizes"_a)
      .def("lay_out", method(read::lay_out), "runs"_a, "table"_a, "num_proposed"_a, "rows"_a)
      .def("pick", method(read::pick), "runs"_a, "rows"_a, "hidden"_a, "picks"_a, "out"_a)
      .def("accept", method(read::accept), "runs"_a, "table"_a, "drawn"_a)
      .def("expand_rows", method(read::expand_rows), "rows"_a, "out"_a, "shift"_a = 0, "filler"_a = 0)
      .def("split_rows", method(read::split_rows), "rows"_a, "split"_a)
      .def("next_tokens", method(read::next_tokens), "table"_a, "rows"_a, "out"_a)
      .def("begin_drafts", method(read::begin_drafts), "table"_a, "drafts"_a, "cursors"_a)
      .def("append_draft", method(read::append_draft), "table"_a, "drafts"_a, "cursors"_a, "logprobs"_a,
           optional("confidence_logits"))
      .def("append_lookup", method(read::append_lookup), "table"_a, "drafts"_a, "slots"_a, "ends"_a, "sizes"_a,
           "min_match"_a, "max_match"_a);
}
