// Threads that compute the experts that a GPU asks for in the middle of its step. They never need Python's lock.
#pragma once

#include <string>

#include "levels.h"
#include "mailbox.h"

namespace lockstep {

// A GPU cannot wake a thread, so one thread watches the mailbox. It spins while requests keep coming, and then sleeps
// for longer and longer between looks.
class ExpertWorker {
 public:
  ExpertWorker(Dispatch* dispatch, int num_threads, std::vector<ExpertShape> layers, const Mailbox& mailbox);
  ~ExpertWorker();

  // Why a request failed, or "" if none did. The terms of such a request are NaN.
  std::string error();

  // For each layer, since the last call: the experts that were computed, their rows beyond the first, and the seconds.
  std::vector<double> take_work();

 private:
  void serve();
  bool await_request(int32_t last_number);
  void compute(const Request& request);
  ExpertTerms op_of(const Request& request) const;

  Dispatch* dispatch_;
  std::vector<ExpertShape> layers_;
  Mailbox mailbox_;
  Pool pool_;
  std::mutex mutex_;  // For the next two.
  std::string error_;
  std::vector<double> work_;
  std::atomic<bool> stopping_{false};
  std::thread watcher_;  // Last, since it uses all of the above as soon as it starts.
};

}  // namespace lockstep
