#include "expert_worker.h"

#include <algorithm>
#include <cfenv>
#include <cmath>

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;

// It bridges a step whose experts are all on the GPU, since waking a thread takes as long as a third of an expert.
constexpr std::chrono::milliseconds kSpinTime{10};
constexpr std::chrono::milliseconds kLongestSleep{4};
constexpr int kIdleTimePerSleep = 128;  // So sleeping delays a request by under 1% of the time since the last.
constexpr size_t kWorkFields = 3;

}  // namespace

ExpertWorker::ExpertWorker(Dispatch* dispatch, int num_threads, std::vector<ExpertShape> layers, const Mailbox& mailbox)
    : dispatch_(dispatch),
      layers_(std::move(layers)),
      mailbox_(mailbox),
      pool_(std::max(num_threads, 1), kSpinTime),
      work_(kWorkFields * layers_.size()),
      watcher_(&ExpertWorker::serve, this) {}

ExpertWorker::~ExpertWorker() {
  stopping_ = true;
  watcher_.join();
}

std::string ExpertWorker::error() {
  std::lock_guard lock(mutex_);
  return error_;
}

std::vector<double> ExpertWorker::take_work() {
  std::lock_guard lock(mutex_);
  return std::exchange(work_, std::vector<double>(work_.size()));
}

void ExpertWorker::serve() {
  std::fesetenv(FE_DFL_ENV);  // A thread inherits its creator's rounding and flushing modes.
  int32_t last_number = *mailbox_.reply;
  while (await_request(last_number)) {
    const Request request = *mailbox_.request;
    try {
      compute(request);
    } catch (const std::exception& error) {
      std::fill_n(mailbox_.terms.data, mailbox_.terms.size(), NAN);
      std::lock_guard lock(mutex_);
      error_ = error.what();
    }
    last_number = request.number;
    __atomic_store_n(mailbox_.reply, last_number, __ATOMIC_RELEASE);
  }
}

// False if the worker is to stop instead.
bool ExpertWorker::await_request(int32_t last_number) {
  const auto is_due = [&] {
    return stopping_ || __atomic_load_n(&mailbox_.request->number, __ATOMIC_ACQUIRE) != last_number;
  };
  const Clock::time_point began = Clock::now();
  while (Clock::now() - began < kSpinTime && !spin_until(is_due)) continue;
  while (!is_due()) {
    std::this_thread::sleep_for(std::min<Clock::duration>((Clock::now() - began) / kIdleTimePerSleep, kLongestSleep));
  }
  return !stopping_;
}

void ExpertWorker::compute(const Request& request) {
  const Clock::time_point began = Clock::now();
  dispatch_(op_of(request), pool_);
  const std::chrono::duration<double> taken = Clock::now() - began;

  std::vector<bool> is_counted(mailbox_.addresses.size());
  std::lock_guard lock(mutex_);
  double* work = &work_[kWorkFields * request.layer];
  for (Index pair = 0; pair < request.num_rows * request.num_chosen; ++pair) {
    const int32_t expert = mailbox_.ids[pair];
    if (expert < 0) continue;
    ++work[is_counted[expert] ? 1 : 0];
    is_counted[expert] = true;
  }
  work[2] += taken.count();
}

ExpertTerms ExpertWorker::op_of(const Request& request) const {
  const ExpertShape& shape = layers_[checked(request.layer, layers_.size(), "layer")];
  const Index num_rows = request.num_rows, num_chosen = request.num_chosen;
  const Index k = shape.gate_up.gate.k, n = shape.down.n;
  const Index most_pairs = std::min(mailbox_.ids.size(), mailbox_.terms.size() / n);
  checked(num_rows, mailbox_.x.size() / k + 1, "the number of rows");
  checked(num_rows * num_chosen, most_pairs + 1, "the number of pairs");
  return {.choices = {.x = {mailbox_.x.data, {num_rows, k}, {k, 1}},
                      .shape = shape,
                      .addresses = mailbox_.addresses,
                      .ids = {mailbox_.ids.data, {num_rows, num_chosen}, {num_chosen, 1}},
                      .limit = request.limit},
          .terms = {mailbox_.terms.data, {num_rows, num_chosen, n}, {num_chosen * n, n, 1}}};
}

}  // namespace lockstep
